// Attention for the sequences that have one token. A block takes the query heads of one KV head, 16 at most, through
// one split of one sequence's keys. Its warps work alone, from global memory straight to their MMAs, and merge at the
// end. The last block of a sequence to finish merges the splits.
#include <algorithm>

#include "turbo/backends/cuda/attention/phases.cuh"
#include "turbo/backends/cuda/attention/readers.cuh"
#include "turbo/backends/cuda/attention/softmax.cuh"
#include "turbo/backends/cuda/attention/tuning.cuh"

namespace turbo::cuda::attention {
namespace {

// The results of several warps, or of several blocks, before they are merged. An item is four dimensions of one row,
// as a lane holds them.
template <int kDim>
struct Partials {
  static constexpr int kRowItems = kDim / 4;

  static constexpr int64_t bytes(int rows) { return rows * (kRowItems * sizeof(float4) + sizeof(Softmax)); }

  __host__ __device__ Partials(void* memory, int64_t count, int rows)
      : items(static_cast<float4*>(memory)),
        states(reinterpret_cast<Softmax*>(items + count * rows * kRowItems)),
        rows(rows) {}

  __device__ Partials from(int part) const {
    Partials later = *this;
    later.items += part * rows * kRowItems;
    later.states += part * rows;
    return later;
  }

  // Odd rows swap neighbouring groups of four items, so that two rows are stored to different banks.
  static __device__ int item_of(int row, int half_slab) {
    return row * kRowItems + (half_slab ^ row % 2) * 4 + quarter_id();
  }
  static __device__ int dim_of(unsigned item, int c) {
    const unsigned half_slab = item % kRowItems / 4 ^ item / kRowItems % 2;
    return half_slab / 2 * kSlabDims + global_dim_of(half_slab % 2, item % 4, c);
  }

  float4* items;    // [parts][rows][kRowItems]
  Softmax* states;  // [parts][rows]
  int rows;
};

struct Merged {
  Softmax state;
  float4 item = {};
};

// Merges the first `count` parts in their order, so the result does not depend on who finished when. Plain loads
// serve for global memory too: no block reads a split before the fence in arrives_last.
template <int kDim>
__device__ Merged merge(const Partials<kDim>& partials, int count, unsigned item) {
  constexpr int kLoadsInFlight = 8, kRowItems = Partials<kDim>::kRowItems;
  Merged total;
#pragma unroll 1
  for (int first = 0; first < count; first += kLoadsInFlight) {
    Merged parts[kLoadsInFlight];
    float best = -INFINITY;
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      // Past the end, the last part is read again and weighs nothing.
      const int row = min(first + i, count - 1) * partials.rows + item / kRowItems;
      parts[i] = {partials.states[row], partials.items[row * kRowItems + item % kRowItems]};
      if (first + i >= count) parts[i].state.base = -INFINITY;
      best = fmaxf(best, parts[i].state.base);
    }
    const float factor = total.state.raise(best);
    auto& [x, y, z, w] = total.item;
    total.item = {x * factor, y * factor, z * factor, w * factor};
#pragma unroll
    for (const auto& [state, added] : parts) {
      const float weight = total.state.merge(state);
      total.item = {x + added.x * weight, y + added.y * weight, z + added.z * weight, w + added.w * weight};
    }
  }
  return total;
}

template <int kDim>
struct Decode : Operands<kDim> {
  int sequence_count;
  int shares;             // the batch's keys are cut into about this many splits
  Partials<kDim> splits;  // [row tiles * KV heads][gridDim.z]
  int* arrivals;          // likewise; a sequence uses that of its first split
};

// A step is the DecodeTuning::kKeys keys that a warp takes at a time.
struct Steps {
  int first;
  int count;  // 0 for padding
};

template <int kDim>
__device__ Steps steps_of(int position, const Scoring& scoring) {
  constexpr unsigned kKeys = DecodeTuning<kDim>::kKeys;
  const int first = scoring.first_key(position) / kKeys;
  return {first, int((position + kKeys) / kKeys) - first};
}

struct Split {
  int sequence;
  int position;  // of its token; -1 for padding
  int first_page;
  int index;
  int count;  // 0 if this block has no work
};

// Gives each sequence splits in proportion to its length, at most `shares + sequence_count - 1` in all, and returns the
// blockIdx.z-th. Each warp works that out for itself, with a lane to a sequence.
template <int kDim>
__device__ Split find_split(const Decode<kDim>& op) {
  constexpr int kKeys = DecodeTuning<kDim>::kKeys;
  const auto describe = [&](int sequence) -> Split {
    if (sequence >= op.sequence_count) return {sequence, -1, 0, 0, 0};
    const BatchSequence entry = op.sequences[sequence];
    return {sequence, entry.start - (entry.slot == kPadding), entry.first_page, 0, 1};
  };
  const int lanes = min(op.sequence_count, kWarp);

  Split mine = describe(lane_id());
  int total = steps_of<kDim>(mine.position, op.scoring).count;
  for (int first = kWarp; first < op.sequence_count; first += kWarp) {
    total += steps_of<kDim>(describe(first + lane_id()).position, op.scoring).count;
  }
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2) total += __shfl_xor_sync(kAllLanes, total, distance);

  int wanted = blockIdx.z;
  for (int first = 0;;) {
    const unsigned steps = steps_of<kDim>(mine.position, op.scoring).count;
    if (steps > kMostUnsplitKeys / kKeys) {
      const unsigned span = max(ceil_div(unsigned(total), op.shares), kLeastSplitKeys / kKeys);
      mine.count = min(ceil_div(steps, span), kMostSplits);
    }
    int end = mine.count;
#pragma unroll 1
    for (int distance = 1; distance < lanes; distance *= 2) {
      const int before = __shfl_up_sync(kAllLanes, end, distance);
      if (lane_id() >= distance) end += before;
    }
    if (const unsigned later = __ballot_sync(kAllLanes, wanted < end)) {
      const int owner = __ffs(later) - 1;
      const auto get = [&](int value) { return __shfl_sync(kAllLanes, value, owner); };
      return {first + owner, get(mine.position), get(mine.first_page), get(wanted - (end - mine.count)),
              get(mine.count)};
    }
    first += kWarp;
    if (first >= op.sequence_count) return {};
    wanted -= __shfl_sync(kAllLanes, end, kWarp - 1);
    mine = describe(first + lane_id());
  }
}

// One step. Its slabs of keys and then of values pass through a ring of registers, which usually holds them all.
template <int kDim, int kBits>
__device__ void attend(RowTile<kDim>& tile, const Chunk* queries, const Chunk* keys, int first_key, int position,
                       const Scoring& scoring) {
  using Tuning = DecodeTuning<kDim>;
  using Reader = SlabReader<kBits>;
  constexpr int kKeyTiles = Tuning::kKeys / kSlabRows, kDimSlabs = kDim / kSlabDims, kSlabs = kKeyTiles * kDimSlabs;
  constexpr int kRing = std::min<int>(2 * kSlabs, Tuning::kRegisters * sizeof(uint32_t) / sizeof(Slab));

  typename Reader::Loaded ring[kRing];
  const auto written_in = [&](int slab) { return position + 1 - first_key - slab / kDimSlabs * kSlabRows; };
  const auto request = [&](int n) {
    const int slab = n % kSlabs, written = written_in(slab);
    if (n < kSlabs) {
      ring[n % kRing] = Reader::load_keys(keys + slab * kSlabStride<kBits>);
    } else if (n < 2 * kSlabs) {
      ring[n % kRing] = Reader::load_values(keys + kKeysToValues<kDim, kBits> + slab * kSlabStride<kBits>, written);
    }
  };
#pragma unroll
  for (int n = 0; n < kRing; ++n) request(n);

  Sums scores[kKeyTiles] = {};
#pragma unroll
  for (int n = 0; n < kSlabs; ++n) {
    add_scores(scores[n / kDimSlabs], load_queries(queries + n % kDimSlabs * kSlabChunks),
               Reader::keys(ring[n % kRing]));
    request(n + kRing);
  }

  Weights weights[kKeyTiles];
  const bool masked = !scoring.sees(position, first_key) || first_key + Tuning::kKeys - 1 > position;
  tile.weigh(scores, weights, scoring, first_key, masked, [&](int) { return position; });

#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    const int n = kSlabs + slab;
    add_values(tile.output[slab % kDimSlabs], weights[slab / kDimSlabs],
               Reader::values(ring[n % kRing], written_in(slab)));
    request(n + kRing);
  }
}

template <int kDim>
__device__ void store(const RowTile<kDim>& tile, const Partials<kDim>& partial) {
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int row = row_of(r);
    if (row >= partial.rows) continue;
    if (quarter_id() == 0) partial.states[row] = tile.rows[r];
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      const auto& [x, y, z, w] = tile.output[i / 2][i % 2].at[r];
      partial.items[partial.item_of(row, i)] = {x, y, z, w};
    }
  }
}

// Where a block's result belongs.
struct Target {
  int64_t first_row;  // among the batch's [tokens][heads]
  int rows;
  int split, splits;
};

// The warps' partial results follow this.
template <int kDim>
struct DecodeShared {
  Chunk queries[kDim / kSlabDims][kSlabChunks];
  Target target;  // the main loop has no registers to spare for it
};

template <int kDim>
__device__ void write_out(const Decode<kDim>& op, const Target& target, unsigned item, const Merged& merged) {
  const float normalizer = merged.state.normalizer();
  const float values[4] = {merged.item.x, merged.item.y, merged.item.z, merged.item.w};
  half* out = op.out + (target.first_row + item / Partials<kDim>::kRowItems) * op.head_dim;
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    const int dim = Partials<kDim>::dim_of(item, c);
    if (dim < op.head_dim) out[dim] = __float2half_rn(values[c] * normalizer);
  }
}

template <int kDim>
__device__ void merge_and_write(const Decode<kDim>& op, const Target target, const Partials<kDim>& of_warps) {
  constexpr int kRowItems = Partials<kDim>::kRowItems;
  const int first_split = (blockIdx.y * gridDim.x + blockIdx.x) * gridDim.z + blockIdx.z - target.split;
  const Partials<kDim> of_splits = op.splits.from(first_split), of_block = of_splits.from(target.split);
  for (unsigned item = threadIdx.x; item < target.rows * kRowItems; item += blockDim.x) {
    const Merged merged = merge(of_warps, blockDim.x / kWarp, item);
    if (target.splits == 1) {
      write_out(op, target, item, merged);
    } else {
      of_block.items[item] = merged.item;
      if (item % kRowItems == 0) of_block.states[item / kRowItems] = merged.state;
    }
  }
  if (target.splits == 1 || !arrives_last(op.arrivals + first_split, target.splits)) return;
  for (unsigned item = threadIdx.x; item < target.rows * kRowItems; item += blockDim.x) {
    write_out(op, target, item, merge(of_splits, target.splits, item));
  }
}

// The grid is [splits of all sequences][KV heads][row tiles].
template <int kDim, int kBits>
__global__ void __launch_bounds__(kDecodeWarps* kWarp, 1) decode_attention(const Decode<kDim> op) {
  constexpr int kKeys = DecodeTuning<kDim>::kKeys, kKeyChunks = Pages<kDim>::kKeyChunks;
  extern __shared__ Chunk memory[];
  auto& shared = *reinterpret_cast<DecodeShared<kDim>*>(memory);
  const int warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp, kv_head = blockIdx.y;

  const Split split = find_split(op);
  if (split.count == 0) return;
  const int first_head = blockIdx.x * kSlabRows, rows = min(op.group - first_head, kSlabRows);
  const int64_t first_row = int64_t{split.sequence} * op.heads + (kv_head * op.group + first_head);
  if (threadIdx.x == 0) shared.target = {first_row, rows, split.index, split.count};

  // The warps of all a sequence's splits take its steps in turn.
  const int stride = warps * split.count * kKeys;
  int key = (steps_of<kDim>(split.position, op.scoring).first + warp * split.count + split.index) * kKeys;
  const auto page_of = [&](int key) {
    return key <= split.position ? op.tables[split.first_page + unsigned(key) / kPageTokens] : 0;
  };
  int page = page_of(key);

  for (int slab = warp; slab < kDim / kSlabDims; slab += warps) {
    const Chunk* queries = op.queries + first_row * kKeyChunks + slab * kRowChunks;
    stage_queries(shared.queries[slab],
                  [&](int row, int chunk) { return row < rows ? queries[row * kKeyChunks + chunk] : Chunk{}; });
  }
  __syncthreads();

  RowTile<kDim> tile;
#pragma unroll 1
  for (; key <= split.position; key += stride) {
    const Chunk* keys = op.pages.template keys<kBits>(page, kv_head, unsigned(key) % kPageTokens);
    page = page_of(key + stride);
    attend<kDim, kBits>(tile, shared.queries[0], keys, key, split.position, op.scoring);
  }
  tile.finish();

  const Partials<kDim> of_warps(&shared + 1, warps, op.splits.rows);
  store(tile, of_warps.from(warp));
  __syncthreads();
  merge_and_write(op, shared.target, of_warps);
}

template <int kDim, int kBits>
void launch_decode(const Attention& op, const Launcher& launcher) {
  const Operands<kDim> operands(op);
  const int sequences = op.batch.decoding, rows = std::min(operands.group, kSlabRows);
  const int row_tiles = ceil_div(operands.group, kSlabRows), blocks_per_split = row_tiles * op.cache.kv_heads;

  const auto shared_bytes = [&](int warps) {
    return int64_t{sizeof(DecodeShared<kDim>)} + warps * Partials<kDim>::bytes(rows);
  };
  const bool small_batch = int64_t{kSplitsPerSequence} * sequences * blocks_per_split <= launcher.multiprocessors;
  int warps = small_batch ? kDecodeWarps : kDecodeWarps / 2;
  while (shared_bytes(warps) > kMaxSharedBytes) warps /= 2;

  // With no room for more splits than sequences there is one share, which splits nothing and touches no scratch.
  const int64_t resident = launcher.multiprocessors * (kDecodeWarps / warps) / blocks_per_split;
  const int64_t wanted = std::clamp<int64_t>(resident, kSplitsPerSequence * sequences, kMostSplits * sequences);
  const int64_t room = std::min<int64_t>(launcher.scratch_bytes / Partials<kDim>::bytes(rows), kCounters);
  const int splits = std::max<int64_t>(sequences, std::min(wanted, room / blocks_per_split));

  const Partials<kDim> partials(launcher.scratch, int64_t{splits} * blocks_per_split, rows);
  launcher("decode attention", decode_attention<kDim, kBits>, dim3(row_tiles, op.cache.kv_heads, splits), warps * kWarp,
           shared_bytes(warps), Decode<kDim>{operands, sequences, splits - sequences + 1, partials, launcher.counters});
}

}  // namespace

void launch_decode(const Attention& op, const Launcher& launcher) {
  with_layout(op.cache, [&](auto dim, auto bits) { launch_decode<dim, bits>(op, launcher); });
}

void load_decode_kernels() {
  for_each_layout([](auto dim, auto bits) { load_kernel(decode_attention<dim, bits>, kMaxSharedBytes); });
}

}  // namespace turbo::cuda::attention
