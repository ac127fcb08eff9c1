// Attention for the sequences that are decoding, with one token or a few, in one launch. A block takes up to 16 rows
// through one split of one sequence's keys. It turns its own queries, and caches the new keys and values if they are in
// its split. Then its warps work alone, from global memory straight to their MMAs, and merge at the end. The last block
// of a sequence to finish merges the splits.
#include <algorithm>

#include "turbo/backends/cuda/attention/merge.cuh"
#include "turbo/backends/cuda/attention/phases.cuh"
#include "turbo/backends/cuda/attention/readers.cuh"
#include "turbo/backends/cuda/attention/rope.cuh"
#include "turbo/backends/cuda/attention/tuning.cuh"

namespace turbo::cuda::attention {
namespace {

template <int kDim, int kBits>
struct Decode {
  Rope<kDim, kBits> rope;
  Output output;
  Scoring scoring;
  const BatchSequence* sequences;
  const int32_t* tables;
  int sequence_count;
  int group;              // query heads for each KV head
  int shares;             // the batch's keys are cut into about this many splits
  Partials<kDim> splits;  // [KV heads][row tiles][gridDim.z]
  int* arrivals;          // likewise; a sequence uses that of its first split
};

// A step is the DecodeTuning::kKeys keys that a warp takes at a time.
struct Steps {
  int first;
  int count;
};

template <int kDim>
__device__ Steps steps_of(const BatchSequence& sequence, const Scoring& scoring) {
  constexpr unsigned kKeys = DecodeTuning<kDim>::kKeys;
  if (sequence.slot == kPadding) return {0, 0};
  const int first = scoring.first_key(sequence.start) / kKeys;
  return {first, int(ceil_div(unsigned(sequence.start + sequence.token_count), kKeys)) - first};
}

struct Split {
  BatchSequence sequence;
  int index;
  int count;  // 0 if this block has no work
};

// Gives each sequence splits in proportion to its length, at most `shares + sequence_count - 1` in all, and returns the
// blockIdx.z-th. Each warp works that out for itself, with a lane to a sequence.
template <int kDim, int kBits>
__device__ Split find_split(const Decode<kDim, kBits>& op) {
  constexpr int kKeys = DecodeTuning<kDim>::kKeys;
  const auto sequence_at = [&](int index) {
    BatchSequence sequence = op.sequences[min(index, op.sequence_count - 1)];
    if (index >= op.sequence_count) sequence.slot = kPadding;
    return sequence;
  };
  const int lanes = min(op.sequence_count, kWarp);

  BatchSequence mine = sequence_at(lane_id());
  int total = steps_of<kDim>(mine, op.scoring).count;
#pragma unroll 1
  for (int first = kWarp; first < op.sequence_count; first += kWarp) {
    total += steps_of<kDim>(sequence_at(first + lane_id()), op.scoring).count;
  }
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2) total += __shfl_xor_sync(kAllLanes, total, distance);

  int wanted = blockIdx.z;
  for (int first = 0;;) {
    const unsigned steps = steps_of<kDim>(mine, op.scoring).count;
    int count = first + lane_id() < op.sequence_count;
    if (steps > kMostUnsplitKeys / kKeys) {
      const unsigned span = max(ceil_div(unsigned(total), op.shares), kLeastSplitKeys / kKeys);
      count = min(ceil_div(steps, span), kMostSplits);
    }
    int end = count;
#pragma unroll 1
    for (int distance = 1; distance < lanes; distance *= 2) {
      const int before = __shfl_up_sync(kAllLanes, end, distance);
      if (lane_id() >= distance) end += before;
    }
    if (const unsigned later = __ballot_sync(kAllLanes, wanted < end)) {
      const int owner = __ffs(later) - 1;
      const auto get = [&](int value) { return __shfl_sync(kAllLanes, value, owner); };
      return {{get(mine.slot), get(mine.first_token), get(mine.token_count), get(mine.start), get(mine.first_page)},
              get(wanted - (end - count)),
              get(count)};
    }
    first += kWarp;
    if (first >= op.sequence_count) return {};
    wanted -= __shfl_sync(kAllLanes, end, kWarp - 1);
    mine = sequence_at(first + lane_id());
  }
}

// The warps' partial results follow this.
template <int kDim>
struct DecodeShared {
  Chunk queries[kDim / kSlabDims][kSlabChunks];
  RopeExchange exchanges[kDecodeWarps];
  // The main loop has no registers to spare for these.
  Rows rows;
  int split, splits;
};

// Brings a step's keys and values as far as L2.
template <int kDim, int kBits>
__device__ void prefetch(const Chunk* keys) {
  constexpr int kLine = 128 / sizeof(Chunk);
  constexpr int kChunks = kKeysToValues<kDim, kBits> * DecodeTuning<kDim>::kKeys / kPageTokens;
  const Chunk* run = keys + lane_id() % 2 * kKeysToValues<kDim, kBits>;
#pragma unroll
  for (int first = 0; first < kChunks; first += kLine * kWarp / 2) {
    const int chunk = first + lane_id() / 2 * kLine;
    if (chunk < kChunks) asm volatile("prefetch.global.L2 [%0];" ::"l"(run + chunk));
  }
}

// Stages the block's queries, and caches the keys and values of `new_tokens`. Several blocks may write the same bytes.
template <int kDim, int kBits>
__device__ void prepare(const Rope<kDim, kBits>& rope, const Rows& rows, int first_token, int new_tokens,
                        DecodeShared<kDim>& shared) {
  constexpr int kLanes = Rope<kDim, kBits>::kLanes;
  const int chunk = rope.chunk(), jobs = rows.count + 2 * new_tokens;
  const auto stage = [&](int row, const Chunk& query) {
    store_query(shared.queries[chunk / kRowChunks], row, chunk % kRowChunks, query);
  };
#pragma unroll 1
  for (int first = threadIdx.x / kWarp * (kWarp / kLanes); first < jobs; first += blockDim.x / kLanes) {
    // Teams past the end repeat the last job, so that the warp stays whole.
    const int own = first + lane_id() / kLanes, job = min(own, jobs - 1), cached = job - rows.count;
    const Head head = cached < 0
                          ? rows.head_of(job)
                          : Head{first_token + cached / 2, rope.heads + cached % 2 * rope.kv_heads + rows.kv_head};
    const int cache_row = rope.cache_rows[head.token];
    const auto input = rope.load(head);
    const Chunk query =
        rope.apply(head.index, input, rope.turn(head.token), cache_row, shared.exchanges[threadIdx.x / kWarp]);
    if (own < rows.count) stage(own, query);
  }
#pragma unroll 1
  for (int row = rows.count + threadIdx.x / kLanes; row < kSlabRows; row += blockDim.x / kLanes) stage(row, {});
}

// One step. Its slabs of keys and then of values pass through a ring of registers, which usually holds them all.
template <int kDim, int kBits>
__device__ void attend(RowTile<kDim>& tile, const DecodeShared<kDim>& shared, const Chunk* keys, int first_key, int end,
                       const Scoring& scoring) {
  using Tuning = DecodeTuning<kDim>;
  using Reader = SlabReader<kBits>;
  constexpr int kKeyTiles = Tuning::kKeys / kSlabRows, kDimSlabs = kDim / kSlabDims, kSlabs = kKeyTiles * kDimSlabs;
  constexpr int kRing = std::min<int>(2 * kSlabs, Tuning::kRegisters * sizeof(uint32_t) / sizeof(Slab));

  typename Reader::Loaded ring[kRing];
  const auto written_in = [&](int slab) { return end - first_key - slab / kDimSlabs * kSlabRows; };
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
    add_scores(scores[n / kDimSlabs], load_queries(shared.queries[n % kDimSlabs]), Reader::keys(ring[n % kRing]));
    request(n + kRing);
  }

  Weights weights[kKeyTiles];
  const bool masked = scoring.masks(shared.rows.first_position, end - 1, first_key, Tuning::kKeys);
  tile.weigh(scores, weights, scoring, first_key, masked, [&](int r) { return shared.rows.position_of(row_of(r)); });

#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    const int n = kSlabs + slab;
    add_values(tile.output + slab % kDimSlabs * 2, weights[slab / kDimSlabs],
               Reader::values(ring[n % kRing], written_in(slab)));
    request(n + kRing);
  }
}

template <int kDim, int kBits>
__device__ void merge_and_write(const Decode<kDim, kBits>& op, const DecodeShared<kDim>& shared,
                                const Partials<kDim>& of_warps) {
  constexpr int kRowItems = Partials<kDim>::kRowItems;
  const int first_split = (blockIdx.y * gridDim.x + blockIdx.x) * gridDim.z + blockIdx.z - shared.split;
  const Partials<kDim> of_splits = op.splits.from(first_split), of_block = of_splits.from(shared.split);
  // Warps stay whole, and their spare lanes repeat the last item.
  const unsigned items = shared.rows.count * kRowItems, end = round_up(items, kWarp);
  float values[kChunkDims];
#pragma unroll 1
  for (unsigned item = threadIdx.x; item < end; item += blockDim.x) {
    const Softmax state = of_warps.template merge<kLeastDecodeWarps>(blockDim.x / kWarp, min(item, items - 1), values);
    if (shared.splits == 1) {
      op.output.template write<kBits>(shared.rows, item / kRowItems, item % kRowItems, pack(values));
    } else if (item < items) {
      of_block.items[item] = pack(values);
      if (item % kRowItems == 0) of_block.states[item / kRowItems] = state;
    }
  }
  if (shared.splits == 1 || !arrives_last(op.arrivals + first_split, shared.splits)) return;
#pragma unroll 1
  for (unsigned item = threadIdx.x; item < end; item += blockDim.x) {
    of_splits.template merge<kSplitsInFlight>(shared.splits, min(item, items - 1), values);
    op.output.template write<kBits>(shared.rows, item / kRowItems, item % kRowItems, pack(values));
  }
}

// The grid is [splits of all sequences][KV heads][row tiles]. Row tiles run together, so they share their keys in L2.
template <int kDim, int kBits>
__global__ void __launch_bounds__(kDecodeWarps* kWarp, 1) decode_attention(const Decode<kDim, kBits> op) {
  constexpr int kKeys = DecodeTuning<kDim>::kKeys;
  extern __shared__ Chunk memory[];
  auto& shared = *reinterpret_cast<DecodeShared<kDim>*>(memory);
  const int warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp, kv_head = blockIdx.y;
  await_inputs();

  const Split split = find_split(op);
  const BatchSequence& sequence = split.sequence;
  const Rows rows(sequence, kv_head, op.group, blockIdx.x * op.splits.rows, op.splits.rows);
  if (split.count == 0 || rows.count <= 0) return;
  if (threadIdx.x == 0) shared.rows = rows, shared.split = split.index, shared.splits = split.count;

  // The warps of all a sequence's splits take its steps in turn.
  const Steps steps = steps_of<kDim>(sequence, op.scoring);
  const int stride = warps * split.count * kKeys, end = steps.count > 0 ? sequence.start + sequence.token_count : 0;
  int key = (steps.first + warp * split.count + split.index) * kKeys;
  const auto page_of = [&](const Rows& rows, int key) {
    return key < end ? op.tables[rows.first_page + unsigned(key) / kPageTokens] : 0;
  };
  const auto keys_at = [&](int page, unsigned key) {
    return op.rope.pages.template keys<kBits>(page, kv_head, key % kPageTokens);
  };
  int page = page_of(rows, key);
  if (key < end) prefetch<kDim, kBits>(keys_at(page, key));

  const auto reads = [&](unsigned position) { return (position / kKeys - steps.first) % split.count == split.index; };
  const bool caches = reads(sequence.start) || reads(end - 1);
  prepare(op.rope, rows, sequence.first_token, caches ? sequence.token_count : 0, shared);
  __syncthreads();

  RowTile<kDim> tile;
#pragma unroll 1
  for (; key < end; key += stride) {
    const Chunk* keys = keys_at(page, key);
    page = page_of(shared.rows, key + stride);
    attend<kDim, kBits>(tile, shared, keys, key, end, op.scoring);
  }

  const Partials<kDim> of_warps(&shared + 1, warps, op.splits.rows);
  of_warps.from(warp).store(tile);
  __syncthreads();
  merge_and_write(op, shared, of_warps);
}

template <int kDim, int kBits>
void launch_decode(const Attention& op, const Launcher& launcher) {
  const int sequences = op.batch.decoding, group = op.heads / op.cache.kv_heads;
  const int row_tiles = ceil_div(op.batch.width * group, kSlabRows), rows = ceil_div(op.batch.width * group, row_tiles);
  const int blocks_per_split = row_tiles * op.cache.kv_heads;

  const auto shared_bytes = [&](int warps) {
    return int64_t{sizeof(DecodeShared<kDim>)} + warps * Partials<kDim>::bytes(rows);
  };
  const bool small_batch = int64_t{kSplitsPerSequence} * sequences * blocks_per_split <= launcher.multiprocessors;
  int warps = small_batch ? kDecodeWarps : kLeastDecodeWarps;
  while (shared_bytes(warps) > kMaxSharedBytes) warps /= 2;

  // With no room for more splits than sequences there is one share, which splits nothing and touches no scratch.
  const int64_t resident = launcher.multiprocessors * (kDecodeWarps / warps) / blocks_per_split;
  const int64_t wanted = std::clamp<int64_t>(resident, kSplitsPerSequence * sequences, kMostSplits * sequences);
  const int64_t room = std::min<int64_t>(launcher.scratch_bytes / Partials<kDim>::bytes(rows), kCounters);
  const int splits = std::max<int64_t>(sequences, std::min(wanted, room / blocks_per_split));

  const Decode<kDim, kBits> decode{Rope<kDim, kBits>(op),
                                   Output(op.out, op.gate, op.cache.head_dim),
                                   Scoring(op.scale, op.window),
                                   op.batch.sequences.as<BatchSequence>(),
                                   op.batch.pages.as<int32_t>(),
                                   sequences,
                                   group,
                                   splits - sequences + 1,
                                   Partials<kDim>(launcher.scratch, int64_t{splits} * blocks_per_split, rows),
                                   launcher.counters};
  launcher.early("decode attention", decode_attention<kDim, kBits>, dim3(row_tiles, op.cache.kv_heads, splits),
                 warps * kWarp, shared_bytes(warps), decode);
}

}  // namespace

void launch_decode(const Attention& op, const Launcher& launcher) {
  with_layout(op.cache, [&](auto dim, auto bits) { launch_decode<dim, bits>(op, launcher); });
}

void load_decode_kernels() {
  for_each_layout([](auto dim, auto bits) { load_kernel(decode_attention<dim, bits>, kMaxSharedBytes); });
}

}  // namespace turbo::cuda::attention
