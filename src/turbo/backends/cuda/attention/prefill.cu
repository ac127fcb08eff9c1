// Flash attention for the sequences that bring several tokens. A sequence's rows are its [tokens][query heads of one KV
// head], so a block's rows share their keys and span few positions. Keys arrive in shared memory while the values
// before them are used, and values while their keys are.
#include "turbo/backends/cuda/attention/codes.cuh"
#include "turbo/backends/cuda/attention/phases.cuh"
#include "turbo/backends/cuda/attention/softmax.cuh"
#include "turbo/backends/cuda/attention/tuning.cuh"

namespace turbo::cuda::attention {
namespace {

template <int kDim, int kBits>
struct Shape {
  static constexpr int kWarps = prefill_tuning(kDim, kBits).warps;
  static constexpr int kRowTiles = prefill_tuning(kDim, kBits).row_tiles;
  static constexpr int kKeys = prefill_tuning(kDim, kBits).keys;
  static constexpr int kThreads = kWarps * kWarp;
  static constexpr int kWarpRows = kRowTiles * kSlabRows;
  static constexpr int kRows = kWarps * kWarpRows;
  static constexpr int kKeyTiles = kKeys / kSlabRows;
  static constexpr int kDimSlabs = kDim / kSlabDims;
};

// One block's rows. Those from `count` on repeat the last.
struct Rows {
  __device__ unsigned token_of(int row) const { return (first_head + min(row, count - 1)) / group; }
  __device__ int position_of(int row) const { return first_position + token_of(row); }
  // Its place among the batch's [tokens][heads].
  __device__ int64_t head_of(int row, int heads) const {
    return int64_t{first_token + token_of(row)} * heads +
           (kv_head * group + (first_head + min(row, count - 1)) % group);
  }

  int first_position, last_position;
  int first_page;
  int kv_head;
  int first_token;  // in the batch
  int first_head;   // in the group
  int count;
  unsigned group;
};

template <int kDim, int kBits>
struct PrefillShared {
  using S = Shape<kDim, kBits>;
  Chunk queries[S::kWarps][S::kRowTiles][S::kDimSlabs][kSlabChunks];
  Chunk keys[S::kKeyTiles][S::kDimSlabs][kSlabChunks];
  Chunk values[S::kKeyTiles][S::kDimSlabs][kSlabChunks];
  Rows rows;  // the main loop has no registers to spare for it
};

// A chunk on its way through registers.
template <int kBits>
struct Held {
  // This thread's chunk of the `index`th slab from `first` on, or zeros.
  __device__ void load(const Chunk* first, unsigned index, bool wanted) {
    const auto& slab = reinterpret_cast<const QuantizedSlab<kBits>*>(first)[index];
    const unsigned place = threadIdx.x % kSlabChunks;
    codes = __ldcg(slab.codes + place);
    scale = wanted ? __ldcg(slab.scales + key_at(place)) : 0;
  }
  __device__ Chunk chunk() const { return expand_chunk<kBits>(codes, scale); }

  Codes<kBits> codes;
  uint32_t scale;
};

template <>
struct Held<16> {
  __device__ Chunk chunk() const { return halves; }

  Chunk halves;
};

// Brings a block's keys and values to shared memory, by turns and in fp16.
template <int kDim, int kBits>
class Pipeline {
 public:
  __device__ Pipeline(Chunk* to, const Chunk* from) { request(to, from, Shape<kDim, kBits>::kKeys); }

  // A barrier, after which the tile that was last requested is whole, and `to` is no longer read. Requests the next
  // tile, with zeros for the keys from `written` on.
  __device__ void advance(Chunk* to, const Chunk* from, int written = Shape<kDim, kBits>::kKeys) {
    complete();
    // Loads into registers go before the barrier, or the compiler would put them off until they are needed.
    if constexpr (!kAsync) request(to, from, written);
    __syncthreads();
    if constexpr (kAsync) request(to, from, written);
  }

  // Ends this thread's part of the last request.
  __device__ void complete() {
    if constexpr (kAsync) {
      asm volatile("cp.async.wait_all;" ::: "memory");
    } else {
#pragma unroll
      for (int i = 0; i < kChunks; ++i) to_[i * S::kThreads] = held_[i].chunk();
    }
  }

 private:
  using S = Shape<kDim, kBits>;
  static constexpr bool kAsync = kArch >= 80 && kBits == 16;
  static constexpr int kChunks = S::kKeyTiles * S::kDimSlabs * kSlabChunks / S::kThreads;

  __device__ void request(Chunk* to, const Chunk* from, int written) {
    to_ = to + threadIdx.x;
    if constexpr (kBits == 16) from += threadIdx.x;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const unsigned slab = i * (S::kThreads / kSlabChunks) + threadIdx.x % S::kThreads / kSlabChunks;
      const int key = slab / S::kDimSlabs * kSlabRows + key_at(threadIdx.x % kSlabChunks);
      const bool wanted = key < written;
      if constexpr (kAsync) {
        const unsigned address = __cvta_generic_to_shared(to_ + i * S::kThreads);
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from + i * S::kThreads),
                     "r"(wanted ? 16 : 0)
                     : "memory");
      } else if constexpr (kBits == 16) {
        held_[i].halves = wanted ? __ldcg(from + i * S::kThreads) : Chunk{};
      } else {
        held_[i].load(from, slab, wanted);
      }
    }
  }

  Chunk* to_;
  Held<kBits> held_[kChunks];  // unless cp.async serves
};

template <int kDim, int kBits>
struct Prefill : Operands<kDim> {
  int first_sequence;  // and its first token, since each sequence before it has one
  int sequence_count;
  int kv_heads;

  // The tiles of all sequences are numbered in one series, with a gap of at most one between two sequences.
  __host__ __device__ int first_tile(int sequence, int first_token) const {
    return int64_t{first_token - first_sequence} * this->group / Shape<kDim, kBits>::kRows + sequence - first_sequence;
  }
};

// The grid is [tiles, the last and longest first][KV heads]. A tile in a gap has no rows.
template <int kDim, int kBits>
__device__ Rows find_rows(const Prefill<kDim, kBits>& op) {
  using S = Shape<kDim, kBits>;
  const int tile = (gridDim.x - 1 - blockIdx.x) / op.kv_heads;
  int index = op.first_sequence;
#pragma unroll 1
  for (int first = index + 1; first < op.sequence_count; first += S::kThreads) {
    const int later = first + threadIdx.x;
    index +=
        __syncthreads_count(later < op.sequence_count && op.first_tile(later, op.sequences[later].first_token) <= tile);
  }

  const BatchSequence sequence = op.sequences[index];
  const unsigned first_row = (tile - op.first_tile(index, sequence.first_token)) * S::kRows;
  Rows rows;
  rows.first_position = sequence.start + first_row / op.group;
  rows.first_page = sequence.first_page;
  rows.kv_head = blockIdx.x % op.kv_heads;
  rows.first_token = sequence.first_token + first_row / op.group;
  rows.first_head = first_row % op.group;
  rows.count = min(sequence.token_count * op.group - int(first_row), S::kRows);
  rows.group = op.group;
  rows.last_position = rows.position_of(S::kRows - 1);
  return rows;
}

// Writes the finished rows in fp16, laid out as keys are.
template <int kDim>
__device__ void stage_output(Chunk (&slabs)[kDim / kSlabDims][kSlabChunks], RowTile<kDim>& tile) {
  tile.finish();
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float normalizer = tile.rows[r].normalizer();
#pragma unroll
    for (int i = 0; i < kDim / 8; ++i) {
      const int slab = i / 4, side = i / 2 % 2, c = i % 2 * 2;
      const unsigned dim = shared_dim_of(side, quarter_id(), c);
      const float* pair = tile.output[slab][side].at[r] + c;
      Chunk* chunk = &slabs[slab][place_in_slab(row_of(r), dim / kChunkDims)];
      reinterpret_cast<uint32_t*>(chunk)[dim % kChunkDims / 2] =
          pack_halves(pair[0] * normalizer, pair[1] * normalizer);
    }
  }
}

template <int kDim, int kBits>
__global__ void __launch_bounds__(Shape<kDim, kBits>::kThreads, 1) prefill_attention(const Prefill<kDim, kBits> op) {
  using S = Shape<kDim, kBits>;
  constexpr int kKeyChunks = Pages<kDim>::kKeyChunks;
  extern __shared__ Chunk memory[];
  auto& shared = *reinterpret_cast<PrefillShared<kDim, kBits>*>(memory);
  const int warp = threadIdx.x / kWarp, warp_row = warp * S::kWarpRows;

  const Rows found = find_rows(op);
  if (found.count <= 0) return;
  if (threadIdx.x == 0) shared.rows = found;
  const Rows& rows = shared.rows;

  int key = op.scoring.first_key(found.first_position) / S::kKeys * S::kKeys;
  int page = op.tables[found.first_page + key / kPageTokens];
  Pipeline<kDim, kBits> pipeline(shared.keys[0][0],
                                 op.pages.template keys<kBits>(page, found.kv_head, key % kPageTokens));

#pragma unroll
  for (int t = 0; t < S::kRowTiles; ++t) {
#pragma unroll
    for (int d = 0; d < S::kDimSlabs; ++d) {
      stage_queries(shared.queries[warp][t][d], [&](int row, int chunk) {
        const Chunk* query = op.queries + found.head_of(warp_row + t * kSlabRows + row, op.heads) * kKeyChunks;
        return __ldg(query + d * kRowChunks + chunk);
      });
    }
  }
  __syncthreads();

  const auto keys_at = [&](int page, unsigned key) {
    return op.pages.template keys<kBits>(page, rows.kv_head, key % kPageTokens);
  };
  RowTile<kDim> tiles[S::kRowTiles];
#pragma unroll 1
  do {
    const Chunk* values = keys_at(page, key) + kKeysToValues<kDim, kBits>;
    page = op.tables[rows.first_page + unsigned(min(key + S::kKeys, rows.last_position)) / kPageTokens];
    pipeline.advance(shared.values[0][0], values, rows.last_position + 1 - key);

    Sums scores[S::kRowTiles][S::kKeyTiles] = {};
#pragma unroll
    for (int d = 0; d < S::kDimSlabs; ++d) {
      Slab queries[S::kRowTiles];
#pragma unroll
      for (int t = 0; t < S::kRowTiles; ++t) queries[t] = load_queries(shared.queries[warp][t][d]);
#pragma unroll
      for (int k = 0; k < S::kKeyTiles; ++k) {
        const Slab slab = load_shared_keys(shared.keys[k][d]);
#pragma unroll
        for (int t = 0; t < S::kRowTiles; ++t) add_scores(scores[t][k], queries[t], slab);
      }
    }

    // After the last step this fetches, from the last page, keys that nobody reads: cheaper than a branch.
    pipeline.advance(shared.keys[0][0], keys_at(page, key + S::kKeys));

    const bool masked = key + S::kKeys - 1 > rows.first_position || !op.scoring.sees(rows.last_position, key);
    Weights weights[S::kRowTiles][S::kKeyTiles];
#pragma unroll
    for (int t = 0; t < S::kRowTiles; ++t) {
      tiles[t].weigh(scores[t], weights[t], op.scoring, key, masked,
                     [&](int r) { return rows.position_of(warp_row + t * kSlabRows + row_of(r)); });
    }

#pragma unroll
    for (int k = 0; k < S::kKeyTiles; ++k) {
#pragma unroll
      for (int d = 0; d < S::kDimSlabs; ++d) {
        const Slab slab = load_shared_values(shared.values[k][d]);
#pragma unroll
        for (int t = 0; t < S::kRowTiles; ++t) add_values(tiles[t].output[d], weights[t][k], slab);
      }
    }
    key += S::kKeys;
  } while (key <= rows.last_position);
  pipeline.complete();

  // The output leaves by way of the warp's queries, so that it is written in whole rows.
  auto& staged = shared.queries[warp];
#pragma unroll
  for (int t = 0; t < S::kRowTiles; ++t) stage_output(staged[t], tiles[t]);
  __syncwarp();
#pragma unroll 2
  for (unsigned i = lane_id(); i < S::kWarpRows * kKeyChunks; i += kWarp) {
    const int row = i / kKeyChunks, chunk = i % kKeyChunks;
    if (warp_row + row < rows.count && chunk * kChunkDims < op.head_dim) {
      reinterpret_cast<Chunk*>(op.out + rows.head_of(warp_row + row, op.heads) * op.head_dim)[chunk] =
          staged[row / kSlabRows][chunk / kRowChunks][place_in_slab(row % kSlabRows, chunk % kRowChunks)];
    }
  }
}

template <int kDim, int kBits>
void launch_prefill(const Attention& op, const Launcher& launcher) {
  static_assert(sizeof(PrefillShared<kDim, kBits>) <= kMaxSharedBytes);
  const Prefill<kDim, kBits> prefill{Operands<kDim>(op), op.batch.decoding, int(op.batch.sequences.rows),
                                     op.cache.kv_heads};
  const int tiles = prefill.first_tile(prefill.sequence_count, op.queries.rows);
  launcher("prefill attention", prefill_attention<kDim, kBits>, tiles * op.cache.kv_heads, Shape<kDim, kBits>::kThreads,
           sizeof(PrefillShared<kDim, kBits>), prefill);
}

}  // namespace

void launch_prefill(const Attention& op, const Launcher& launcher) {
  with_layout(op.cache, [&](auto dim, auto bits) { launch_prefill<dim, bits>(op, launcher); });
}

void load_prefill_kernels() {
  for_each_layout(
      [](auto dim, auto bits) { load_kernel(prefill_attention<dim, bits>, sizeof(PrefillShared<dim, bits>)); });
}

}  // namespace turbo::cuda::attention
