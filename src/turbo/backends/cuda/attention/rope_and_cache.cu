// RopeAndCache. A block takes some heads of one token. First each thread prepares one dimension for all of them. Then
// teams of stored_dim / 8 lanes take a head each, and each lane a chunk of it.
#include "turbo/backends/cuda/attention/pages.cuh"
#include "turbo/backends/cuda/attention/phases.cuh"
#include "turbo/backends/cuda/attention/quantize.cuh"
#include "turbo/backends/cuda/attention/tuning.cuh"
#include "turbo/backends/cuda/kernels.h"
#include "turbo/backends/cuda/launch.cuh"

namespace turbo::cuda {
namespace attention {
namespace {

template <int kDim>
struct Rope {
  const Chunk* qkv;
  int64_t qkv_stride;
  const float* q_norm;
  const float* k_norm;
  const float* frequencies;
  RopeSections sections;
  const int32_t* shifts;
  const int32_t* positions;
  const int32_t* cache_rows;
  Chunk* queries;
  Pages<kDim> pages;
  int heads, kv_heads, head_dim, pairs;
  float epsilon, rope_scale;
  int block_heads;
  HeadRotation rotation;
};

// A block has stored_dim threads.
constexpr int kTeams = kChunkDims;

// What each dimension becomes: normed[dim] * own + normed[its partner] * other.
template <int kDim>
struct alignas(16) Dimensions {
  float own[kDim];
  float other[kDim];
  int partner[kDim];    // as an index into a team's columns of `normed`
  float norm[2][kDim];  // of queries, and of keys
};

// {cos, sin}. The fast intrinsics are exact only near zero, and sincosf's own reduction needs local memory. Here the
// first fmaf is exact, and the second adds what 2 pi loses as a float.
__device__ float2 unit_vector(float angle) {
  constexpr double kTurn = 2 * M_PI;
  constexpr float kHigh = kTurn, kLow = kTurn - double{kHigh};
  const float turns = rintf(angle * float{1 / kTurn});
  const float rest = fmaf(turns, -kLow, fmaf(turns, -kHigh, angle));
  return {__cosf(rest), __sinf(rest)};
}

template <int kDim>
__device__ void prepare(Dimensions<kDim>& dimensions, const Rope<kDim>& op, int position) {
  const unsigned dim = threadIdx.x, pairs = op.pairs;
  const bool first = dim < pairs, turned = dim < 2 * pairs, inside = dim < op.head_dim;
  const float frequency = turned ? op.frequencies[first ? dim : dim - pairs] : 0;
  if (op.shifts && turned) position += op.shifts[blockIdx.x * kRopeAxes + op.sections.axis(first ? dim : dim - pairs)];
  const float q_norm = op.q_norm && inside ? op.q_norm[dim] : 1, k_norm = op.k_norm && inside ? op.k_norm[dim] : 1;

  const float2 unit = unit_vector(__fmul_rn(position, frequency));
  const unsigned partner = first ? dim + pairs : turned ? dim - pairs : dim;
  dimensions.own[dim] = turned ? unit.x * op.rope_scale : 1;
  dimensions.other[dim] = turned ? (first ? -unit.y : unit.y) * op.rope_scale : 0;
  dimensions.partner[dim] = partner % kChunkDims * kDim + partner / kChunkDims;
  dimensions.norm[0][dim] = q_norm;
  dimensions.norm[1][dim] = k_norm;
}

// A chunk's worth of a table, which takes two loads instead of eight.
template <class T>
struct alignas(16) Run {
  T at[kChunkDims];
};

template <class T>
__device__ Run<T> load_run(const T* first) {
  return *reinterpret_cast<const Run<T>*>(first);
}

// One lane's chunk of a key or a value, for a cache of 8 or 4 bits. `slab` is where it belongs.
template <int kBits>
__device__ void store(const QuantizedChunk<kBits>& quantized, Chunk* slab, unsigned key, unsigned chunk) {
  auto& stored = *reinterpret_cast<QuantizedSlab<kBits>*>(slab);
  stored.codes[place_in_slab(key, chunk)] = quantized.codes;
  if (chunk == 0) stored.scales[key] = quantized.scale;
}

// The grid is [heads / block_heads][tokens].
template <int kDim, int kBits>
__global__ void __launch_bounds__(kDim) rope_and_cache(const Rope<kDim> op) {
  constexpr unsigned kLanes = Pages<kDim>::kKeyChunks;
  __shared__ Dimensions<kDim> dimensions;
  __shared__ float normed[kChunkDims * kDim];  // [a chunk's elements][threads]

  const int64_t token = blockIdx.x;
  const int chunk = threadIdx.x % kLanes, head_chunks = unsigned(op.head_dim) / kChunkDims;
  const int all_heads = op.heads + 2 * op.kv_heads, first_head = blockIdx.y * op.block_heads;
  const int end_head = min(first_head + op.block_heads, all_heads);
  const auto head_at = [&](int turn) -> int { return first_head + turn * kTeams + threadIdx.x / kLanes; };

  // No load depends on another.
  const int position = op.positions[token], cache_row = op.cache_rows[token];
  const Chunk* qkv = op.qkv + token * op.qkv_stride + chunk;
  Chunk inputs[kRopeHeads];
#pragma unroll
  for (int turn = 0; turn < kRopeHeads; ++turn) {
    inputs[turn] = head_at(turn) < end_head && chunk < head_chunks ? qkv[head_at(turn) * head_chunks] : Chunk{};
  }
  prepare(dimensions, op, position);
  __syncthreads();

  const int first_dim = chunk * kChunkDims;
  const auto own = load_run(dimensions.own + first_dim), other = load_run(dimensions.other + first_dim);
  const auto partner = load_run(dimensions.partner + first_dim);
  const float* team = normed + threadIdx.x - chunk;
  const unsigned offset = unsigned(cache_row) % kPageTokens;
  // In the first head's keys: this lane's chunk, or with 8 or 4 bits its slab.
  Chunk* cache = op.pages.template keys<kBits>(unsigned(cache_row) / kPageTokens, 0, offset / kSlabRows * kSlabRows) +
                 (chunk / kRowChunks * kSlabStride<kBits> +
                  (kBits == 16 ? place_in_slab(offset % kSlabRows, chunk % kRowChunks) : 0));
#pragma unroll
  for (int turn = 0; turn < kRopeHeads; ++turn) {
    if (first_head + turn * kTeams >= end_head) break;
    const int head = head_at(turn);
    const bool is_query = head < op.heads, is_value = head >= op.heads + op.kv_heads;

    // Values come this way too, so that warps stay whole, and are written as they came.
    float values[kChunkDims], squares = 0;
    unpack(inputs[turn], values);
#pragma unroll
    for (const float value : values) squares += value * value;
    const float mean = __fdividef(warp_sum<kLanes>(squares), op.head_dim);
    const float factor = (is_query ? op.q_norm : op.k_norm) ? rsqrtf(mean + op.epsilon) : 1;
    const auto weights = load_run(dimensions.norm[!is_query] + first_dim);
#pragma unroll
    for (int i = 0; i < kChunkDims; ++i) normed[i * kDim + threadIdx.x] = values[i] *= factor * weights.at[i];
    __syncwarp();

#pragma unroll
    for (int i = 0; i < kChunkDims; ++i) values[i] = values[i] * own.at[i] + team[partner.at[i]] * other.at[i];
    __syncwarp();

    [[maybe_unused]] QuantizedChunk<kBits> quantized = {};
    if constexpr (kBits != 16) {
      if (!is_query) unpack(is_value ? inputs[turn] : pack(values), values);
      rotate(values, op.rotation);
      if (__any_sync(kAllLanes, !is_query)) quantized = quantize<kBits>(values);
    }

    if (head >= end_head) continue;
    if (is_query) {
      op.queries[(token * op.heads + head) * kLanes + chunk] = cache_row == kPadding ? Chunk{} : pack(values);
    } else if (cache_row != kPadding) {
      const int kv_head = head - op.heads - is_value * op.kv_heads;
      constexpr int kTile = kKeysToValues<kDim, kBits>;
      if constexpr (kBits == 16) {
        cache[(2 * kv_head + is_value) * kTile] = is_value ? inputs[turn] : pack(values);
      } else {
        store(quantized, cache + (2 * kv_head + is_value) * kTile, offset % kSlabRows, chunk % kRowChunks);
      }
    }
  }
}

template <int kDim, int kBits>
void launch_rope(const RopeAndCache& op, const Launcher& launcher) {
  const int all_heads = op.heads + 2 * op.cache.kv_heads;
  const bool plenty = op.qkv.rows * ceil_div(all_heads, kTeams) > kRopeBlocks * launcher.multiprocessors;
  const int block_heads = plenty ? kTeams * kRopeHeads : kTeams;
  const Rope<kDim> rope{op.qkv.as<Chunk>(),
                        op.qkv.stride / kChunkDims,
                        op.q_norm.as<float>(),
                        op.k_norm.as<float>(),
                        op.frequencies.as<float>(),
                        op.sections,
                        op.batch.rope_shifts.as<int32_t>(),
                        op.batch.positions.as<int32_t>(),
                        op.batch.cache_rows.as<int32_t>(),
                        op.queries.as<Chunk>(),
                        Pages<kDim>(op.cache),
                        op.heads,
                        op.cache.kv_heads,
                        op.cache.head_dim,
                        int(op.frequencies.columns),
                        op.epsilon,
                        op.rope_scale,
                        block_heads,
                        HeadRotation(op.cache.head_dim)};
  const dim3 grid(op.qkv.rows, ceil_div(all_heads, block_heads));
  launcher("RoPE and the cache write", rope_and_cache<kDim, kBits>, grid, kDim, 0, rope);
}

}  // namespace

void load_rope_kernels() {
  for_each_layout([](auto dim, auto bits) { load_kernel(rope_and_cache<dim, bits>); });
}

}  // namespace attention

void launch(const RopeAndCache& op, const Launcher& launcher) {
  attention::with_layout(op.cache, [&](auto dim, auto bits) { attention::launch_rope<dim, bits>(op, launcher); });
}

}  // namespace turbo::cuda
