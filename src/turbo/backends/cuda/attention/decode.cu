// Attention for the sequences that are decoding, with one token or a few, in one launch. A block takes up to 16 rows
// through one split of one sequence's keys. It turns its own queries, and caches the new keys and values if they are in
// its split. Then its warps work alone, from global memory straight to their MMAs, and merge at the end. The last block
// of a sequence to finish merges the splits.
//
// No kernel overlaps BeginStep, so a block that starts early finds its work and its angles before qkv is ready.
#include <algorithm>

#include "turbo/backends/cuda/attention/decode_plan.h"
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
  int group;  // query heads for each KV head
  DecodePlan plan;
  Partials<kDim> splits;  // [KV heads][row tiles][gridDim.z]
  int* arrivals;          // likewise; a sequence uses that of its first split
};

template <int kDim>
inline constexpr int kStepKeys = step_keys(kArch, kDim);

struct Steps {
  int first;
  int count;
};

template <int kDim>
__device__ Steps steps_of(const BatchSequence& sequence, const Scoring& scoring) {
  constexpr unsigned kKeys = kStepKeys<kDim>;
  if (sequence.slot == kPadding) return {0, 0};
  const int first = scoring.first_key(sequence.start) / kKeys;
  return {first, int(ceil_div(unsigned(sequence.start + sequence.token_count), kKeys)) - first};
}

struct Split {
  BatchSequence sequence;
  int index;
  int count;  // 0 if this block has no work
};

// The blockIdx.z-th split. Each warp works that out for itself, with a lane to a sequence.
template <int kDim, int kBits>
__device__ Split find_split(const Decode<kDim, kBits>& op) {
  const auto sequence_at = [&](int index) {
    const BatchSequence& entry = op.sequences[min(index, op.sequence_count - 1)];
    return BatchSequence{index < op.sequence_count ? __ldcg(&entry.slot) : kPadding, __ldcg(&entry.first_token),
                         __ldcg(&entry.token_count), __ldcg(&entry.start), __ldcg(&entry.first_page)};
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
    const int count =
        first + lane_id() < op.sequence_count ? op.plan.splits_of(steps_of<kDim>(mine, op.scoring).count, total) : 0;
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
  constexpr int kChunks = kKeysToValues<kDim, kBits> * kStepKeys<kDim> / kPageTokens;
  const Chunk* run = keys + lane_id() % 2 * kKeysToValues<kDim, kBits>;
#pragma unroll
  for (int first = 0; first < kChunks; first += kLine * kWarp / 2) {
    const int chunk = first + lane_id() / 2 * kLine;
    if (chunk < kChunks) asm volatile("prefetch.global.L2 [%0];" ::"l"(run + chunk));
  }
}

// Stages the block's queries, and caches the keys and values of `new_tokens`. Several blocks may write the same bytes.
// Each warp calls `begin` once, before its first read of qkv.
template <int kDim, int kBits, class Begin>
__device__ void prepare(const Rope<kDim, kBits>& rope, const Rows& rows, int first_token, int new_tokens,
                        DecodeShared<kDim>& shared, Begin begin) {
  constexpr int kLanes = Rope<kDim, kBits>::kLanes;
  const int chunk = rope.chunk(), teams = blockDim.x / kLanes, jobs = rows.count + 2 * new_tokens;
  const auto stage = [&](int row, const Chunk& query) {
    store_query(shared.queries[chunk / kRowChunks], row, chunk % kRowChunks, query);
  };
  int own = threadIdx.x / kLanes;
#pragma unroll 1
  for (int row = rows.count + own; row < kSlabRows; row += teams) stage(row, {});
#pragma unroll 1
  do {
    // Teams past the end repeat the last job, so that the warp stays whole.
    const int job = min(own, jobs - 1), cached = job - rows.count;
    const Head head = cached < 0
                          ? rows.head_of(job)
                          : Head{first_token + cached / 2, rope.heads + cached % 2 * rope.kv_heads + rows.kv_head};
    const int cache_row = rope.cache_row(head.token);
    const auto norm = rope.norm(head.index);
    const auto turn = rope.turn(head.token);
    if (own < teams) begin();
    const Chunk query =
        rope.apply(head.index, rope.load(head), norm, turn, cache_row, shared.exchanges[threadIdx.x / kWarp]);
    if (own < rows.count) stage(own, query);
  } while (__any_sync(kAllLanes, (own += teams) < jobs));
}

// One step. Its slabs of keys and then of values pass through a ring of registers, which usually holds them all.
template <int kDim, int kBits>
__device__ void attend(RowTile<kDim>& tile, const DecodeShared<kDim>& shared, const Chunk* keys, int first_key, int end,
                       const Scoring& scoring) {
  using Reader = SlabReader<kBits>;
  constexpr int kKeyTiles = kStepKeys<kDim> / kSlabRows, kDimSlabs = kDim / kSlabDims, kSlabs = kKeyTiles * kDimSlabs;
  constexpr int kRing = std::min<int>(2 * kSlabs, ring_registers(kDim) * sizeof(uint32_t) / sizeof(Slab));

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
  const bool masked = scoring.masks(shared.rows.first_position, end - 1, first_key, kStepKeys<kDim>);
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
    const Softmax state = of_warps.template merge<kWarpsInFlight>(blockDim.x / kWarp, min(item, items - 1), values);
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
  constexpr int kKeys = kStepKeys<kDim>;
  extern __shared__ Chunk memory[];
  auto& shared = *reinterpret_cast<DecodeShared<kDim>*>(memory);
  const int warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp, kv_head = blockIdx.y;

  const Split split = find_split(op);
  const BatchSequence& sequence = split.sequence;
  const Rows rows(sequence, kv_head, op.group, blockIdx.x * op.plan.rows, op.plan.rows);
  if (split.count == 0 || rows.count <= 0) return;  // the first block always stays to await its inputs
  if (threadIdx.x == 0) shared.rows = rows, shared.split = split.index, shared.splits = split.count;

  // The warps of all a sequence's splits take its steps in turn.
  const Steps steps = steps_of<kDim>(sequence, op.scoring);
  const int end = steps.count > 0 ? sequence.start + sequence.token_count : 0;
  int key = (steps.first + warp * split.count + split.index) * kKeys;
  const auto page_of = [&](const Rows& rows, int key) {
    return key < end ? __ldcg(op.tables + rows.first_page + unsigned(key) / kPageTokens) : 0;
  };
  const auto keys_at = [&](int page, unsigned key) {
    return op.rope.pages.template keys<kBits>(page, kv_head, key % kPageTokens);
  };
  int page = page_of(rows, key);

  const auto reads = [&](unsigned position) { return (position / kKeys - steps.first) % split.count == split.index; };
  const bool caches = reads(sequence.start) || reads(end - 1);
  prepare(op.rope, rows, sequence.first_token, caches ? sequence.token_count : 0, shared, [&] {
    if (key < end) prefetch<kDim, kBits>(keys_at(page, key));
    await_inputs();
  });
  __syncthreads();

  RowTile<kDim> tile;
#pragma unroll 1
  while (key < end) {
    const Chunk* keys = keys_at(page, key);
    const auto next_key = [&] { return key + warps * shared.splits * kKeys; };
    page = page_of(shared.rows, next_key());
    attend<kDim, kBits>(tile, shared, keys, key, end, op.scoring);
    key = next_key();
  }

  const Partials<kDim> of_warps(&shared + 1, warps, op.plan.rows);
  of_warps.from(warp).store(tile);
  __syncthreads();
  merge_and_write(op, shared, of_warps);
}

template <int kDim, int kBits>
void launch_decode(const Attention& op, const Launcher& launcher) {
  const int sequences = op.batch.decoding, kv_heads = op.cache.kv_heads, group = op.heads / kv_heads;
  constexpr int kFixedBytes = sizeof(DecodeShared<kDim>);
  const DecodePlan plan(
      {sequences, op.batch.width * group, kv_heads, kDim},
      {kArch, launcher.multiprocessors, kMaxSharedBytes - kFixedBytes, launcher.scratch_bytes, kCounters});
  const Decode<kDim, kBits> decode{
      Rope<kDim, kBits>(op),
      Output(op.out, op.gate, op.cache.head_dim),
      Scoring(op.scale, op.window),
      op.batch.sequences.as<BatchSequence>(),
      op.batch.pages.as<int32_t>(),
      sequences,
      group,
      plan,
      Partials<kDim>(launcher.scratch, int64_t{plan.splits} * plan.row_tiles * kv_heads, plan.rows),
      launcher.counters};
  launcher.early("decode attention", decode_attention<kDim, kBits>, dim3(plan.row_tiles, kv_heads, plan.splits),
                 plan.warps * kWarp, kFixedBytes + plan.warps * plan.rows * partial_bytes(kDim), decode);
}

}  // namespace

void launch_decode(const Attention& op, const Launcher& launcher) {
  with_layout(op.cache, [&](auto dim, auto bits) { launch_decode<dim, bits>(op, launcher); });
}

void load_decode_kernels() {
  for_each_layout([](auto dim, auto bits) { load_kernel(decode_attention<dim, bits>, kMaxSharedBytes); });
}

}  // namespace turbo::cuda::attention
