// Flash attention for the sequences that bring several tokens. A sequence's rows are its [tokens][query heads of one KV
// head], so a block's rows share their keys and span few positions. Keys arrive in shared memory while the values
// before them are used, and values while their keys are.
#include "turbo/backends/cuda/attention/phases.cuh"
#include "turbo/backends/cuda/attention/softmax.cuh"
#include "turbo/backends/cuda/attention/tuning.cuh"

namespace turbo::cuda::attention {
namespace {

template <int kDim>
struct Shape {
  static constexpr int kWarps = prefill_tuning(kDim).warps;
  static constexpr int kRowTiles = prefill_tuning(kDim).row_tiles;
  static constexpr int kKeys = prefill_tuning(kDim).keys;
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

template <int kDim>
struct PrefillShared {
  using S = Shape<kDim>;
  Chunk queries[S::kWarps][S::kRowTiles][S::kDimSlabs][kSlabChunks];
  Chunk keys[S::kKeyTiles][S::kDimSlabs][kSlabChunks];
  Chunk values[S::kKeyTiles][S::kDimSlabs][kSlabChunks];
  Rows rows;  // the main loop has no registers to spare for it
};

// Brings a block's keys and values to shared memory, by turns.
template <int kDim>
class Pipeline {
 public:
  __device__ Pipeline(Chunk* to, const Chunk* from) { request(to, from, Shape<kDim>::kKeys); }

  // A barrier, after which the tile that was last requested is whole, and `to` is no longer read. Requests the next
  // tile, with zeros for the keys from `written` on.
  __device__ void advance(Chunk* to, const Chunk* from, int written = Shape<kDim>::kKeys) {
    complete();
    // Loads into registers go before the barrier, or the compiler would put them off until they are needed.
    if constexpr (kArch < 80) request(to, from, written);
    __syncthreads();
    if constexpr (kArch >= 80) request(to, from, written);
  }

  // Ends this thread's part of the last request.
  __device__ void complete() {
    if constexpr (kArch >= 80) {
      asm volatile("cp.async.wait_all;" ::: "memory");
    } else {
#pragma unroll
      for (int i = 0; i < kChunks; ++i) to_[i * S::kThreads] = held_[i];
    }
  }

 private:
  using S = Shape<kDim>;
  static constexpr int kChunks = S::kKeyTiles * S::kDimSlabs * kSlabChunks / S::kThreads;

  __device__ void request(Chunk* to, const Chunk* from, int written) {
    to_ = to + threadIdx.x;
    from += threadIdx.x;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const unsigned slab = i * (S::kThreads / kSlabChunks) + threadIdx.x % S::kThreads / kSlabChunks;
      const int key = slab / S::kDimSlabs * kSlabRows + key_at(threadIdx.x % kSlabChunks);
      const bool wanted = key < written;
      if constexpr (kArch >= 80) {
        const unsigned address = __cvta_generic_to_shared(to_ + i * S::kThreads);
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from + i * S::kThreads),
                     "r"(wanted ? 16 : 0)
                     : "memory");
      } else {
        held_[i] = wanted ? __ldcg(from + i * S::kThreads) : Chunk{};
      }
    }
  }

  Chunk* to_;
  Chunk held_[kChunks];  // where there is no cp.async
};

template <int kDim>
struct Prefill : Operands<kDim> {
  int first_sequence;  // and its first token, since each sequence before it has one
  int sequence_count;
  int kv_heads;

  // The tiles of all sequences are numbered in one series, with a gap of at most one between two sequences.
  __host__ __device__ int first_tile(int sequence, int first_token) const {
    return int64_t{first_token - first_sequence} * this->group / Shape<kDim>::kRows + sequence - first_sequence;
  }
};

// The grid is [tiles, the last and longest first][KV heads]. A tile in a gap has no rows.
template <int kDim>
__device__ Rows find_rows(const Prefill<kDim>& op) {
  using S = Shape<kDim>;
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

template <int kDim>
__global__ void __launch_bounds__(Shape<kDim>::kThreads, 1) prefill_attention(const Prefill<kDim> op) {
  using S = Shape<kDim>;
  constexpr int kKeyChunks = Pages<kDim>::kKeyChunks;
  extern __shared__ Chunk memory[];
  auto& shared = *reinterpret_cast<PrefillShared<kDim>*>(memory);
  const int warp = threadIdx.x / kWarp, warp_row = warp * S::kWarpRows;

  const Rows found = find_rows(op);
  if (found.count <= 0) return;
  if (threadIdx.x == 0) shared.rows = found;
  const Rows& rows = shared.rows;

  int key = op.scoring.first_key(found.first_position) / S::kKeys * S::kKeys;
  int page = op.tables[found.first_page + key / kPageTokens];
  Pipeline<kDim> pipeline(shared.keys[0][0], op.pages.keys(page, found.kv_head, key % kPageTokens));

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

  const auto keys_at = [&](int page, unsigned key) { return op.pages.keys(page, rows.kv_head, key % kPageTokens); };
  RowTile<kDim> tiles[S::kRowTiles];
#pragma unroll 1
  do {
    const Chunk* values = keys_at(page, key) + Pages<kDim>::kKeysToValues;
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

template <int kDim>
void launch_prefill(const Attention& op, const Launcher& launcher) {
  static_assert(sizeof(PrefillShared<kDim>) <= kMaxSharedBytes);
  const Prefill<kDim> prefill{Operands<kDim>(op), op.batch.decoding, int(op.batch.sequences.rows), op.cache.kv_heads};
  const int tiles = prefill.first_tile(prefill.sequence_count, op.queries.rows);
  launcher("prefill attention", prefill_attention<kDim>, tiles * op.cache.kv_heads, Shape<kDim>::kThreads,
           sizeof(PrefillShared<kDim>), prefill);
}

}  // namespace

void launch_prefill(const Attention& op, const Launcher& launcher) {
  with_stored_dim(op.cache, [&](auto dim) { launch_prefill<dim>(op, launcher); });
}

void load_prefill_kernels() {
  for_each_stored_dim([](auto dim) { load_kernel(prefill_attention<dim>, sizeof(PrefillShared<dim>)); });
}

}  // namespace turbo::cuda::attention
