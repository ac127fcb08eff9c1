// RopeAndCache. A team of stored_dim / 8 lanes takes a few heads of one token, all queries, all keys or all values, and
// each lane takes one chunk of each. Values go the same way as the others, with no norm and no dimensions to turn.
#include "turbo/backends/cuda/attention/pages.cuh"
#include "turbo/backends/cuda/attention/phases.cuh"
#include "turbo/backends/cuda/attention/tuning.cuh"
#include "turbo/backends/cuda/kernels.h"
#include "turbo/backends/cuda/launch.cuh"

namespace turbo::cuda {
namespace attention {
namespace {

template <int kDim>
struct Rope {
  const Chunk* qkv;
  const float* q_norm;
  const float* k_norm;
  const float* frequencies;
  const int32_t* positions;
  const int32_t* cache_rows;
  Chunk* queries;
  Pages<kDim> pages;
  int tokens, heads, kv_heads, head_dim, pairs;
  float epsilon, rope_scale;
  int team_heads;
  int query_teams, key_teams;  // for each token; values have as many as keys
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

__device__ void unpack(const Chunk& chunk, float (&values)[kChunkDims]) {
  half halves[kChunkDims];
  memcpy(halves, &chunk, sizeof chunk);
#pragma unroll
  for (int i = 0; i < kChunkDims; ++i) values[i] = __half2float(halves[i]);
}

__device__ Chunk pack(const float (&values)[kChunkDims]) {
  return {pack_halves(values[0], values[1]), pack_halves(values[2], values[3]), pack_halves(values[4], values[5]),
          pack_halves(values[6], values[7])};
}

template <int kDim>
__global__ void __launch_bounds__(kRopeThreads) rope_and_cache(const Rope<kDim> op) {
  constexpr unsigned kLanes = Pages<kDim>::kKeyChunks;
  // A dimension's partner may be anywhere in the team. Each row of this is one element of every lane's chunk.
  __shared__ float normed[kChunkDims * kRopeThreads];

  // Teams past the last token do its work, so that warps stay whole, and write nothing.
  const unsigned teams = op.query_teams + 2 * op.key_teams, chunk = threadIdx.x % kLanes;
  const unsigned index = blockIdx.x * (kRopeThreads / kLanes) + threadIdx.x / kLanes;
  const int token = min(index / teams, op.tokens - 1), team = index % teams;
  const bool is_query = team < op.query_teams, is_value = team >= op.query_teams + op.key_teams;
  const int first_head = (is_query ? team : team - op.query_teams - is_value * op.key_teams) * op.team_heads;
  const int heads =
      index / teams < op.tokens ? min(op.team_heads, (is_query ? op.heads : op.kv_heads) - first_head) : 0;
  const int head_chunks = op.head_dim / kChunkDims;
  const bool inside = chunk < head_chunks;

  // No load depends on another.
  const int position = op.positions[token], cache_row = op.cache_rows[token];
  const int heads_before = (is_query ? 0 : op.heads + is_value * op.kv_heads) + first_head;
  const Chunk* from = op.qkv + (int64_t{token} * (op.heads + 2 * op.kv_heads) + heads_before) * head_chunks + chunk;
  Chunk inputs[kRopeHeads];
#pragma unroll
  for (int h = 0; h < kRopeHeads; ++h) inputs[h] = inside && h < heads ? from[h * head_chunks] : Chunk{};

  const float* norm = is_query ? op.q_norm : is_value ? nullptr : op.k_norm;
  float4 weights[2] = {{1, 1, 1, 1}, {1, 1, 1, 1}};
  if (norm && inside) {
    weights[0] = reinterpret_cast<const float4*>(norm)[2 * chunk];
    weights[1] = reinterpret_cast<const float4*>(norm)[2 * chunk + 1];
  }
  float weight[kChunkDims];
  memcpy(weight, weights, sizeof weight);

  const unsigned pairs = is_value ? 0 : op.pairs;
  float frequency[kChunkDims];
#pragma unroll
  for (int i = 0; i < kChunkDims; ++i) {
    const unsigned dim = chunk * kChunkDims + i;
    frequency[i] = dim < 2 * pairs ? op.frequencies[dim < pairs ? dim : dim - pairs] : 0;
  }

  // out = own * turn.x + partner * turn.y
  float2 turn[kChunkDims];
  int partner[kChunkDims];
#pragma unroll
  for (int i = 0; i < kChunkDims; ++i) {
    const unsigned dim = chunk * kChunkDims + i;
    const bool first = dim < pairs, turned = dim < 2 * pairs;
    const float2 unit = unit_vector(__fmul_rn(position, frequency[i]));
    turn[i] = turned ? float2{unit.x * op.rope_scale, (first ? -unit.y : unit.y) * op.rope_scale} : float2{1, 0};
    const unsigned other = first ? dim + pairs : turned ? dim - pairs : dim;
    partner[i] = other % kChunkDims * kRopeThreads + threadIdx.x - chunk + other / kChunkDims;
  }

  const bool padding = cache_row == kPadding;
  const unsigned offset = unsigned(cache_row) % kPageTokens;
  Chunk* to = op.queries + (int64_t{token} * op.heads + first_head) * kLanes + chunk;
  int to_stride = kLanes;
  if (!is_query) {
    to = op.pages.keys(unsigned(cache_row) / kPageTokens, first_head, offset / kSlabRows * kSlabRows) +
         (is_value * Pages<kDim>::kKeysToValues + chunk / kRowChunks * kSlabChunks +
          place_in_slab(offset % kSlabRows, chunk % kRowChunks));
    to_stride = 2 * Pages<kDim>::kKeysToValues;
  }

#pragma unroll
  for (int h = 0; h < kRopeHeads; ++h) {
    if (h == op.team_heads) break;
    float values[kChunkDims], squares = 0;
    unpack(inputs[h], values);
#pragma unroll
    for (const float value : values) squares += value * value;
    squares = warp_sum<kLanes>(squares);
    const float factor = norm && inside ? rsqrtf(__fdividef(squares, op.head_dim) + op.epsilon) : 1;

#pragma unroll
    for (int i = 0; i < kChunkDims; ++i) normed[i * kRopeThreads + threadIdx.x] = values[i] *= factor * weight[i];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kChunkDims; ++i) values[i] = values[i] * turn[i].x + normed[partner[i]] * turn[i].y;
    __syncwarp();

    if (h < heads && (is_query || !padding)) to[h * to_stride] = padding ? Chunk{} : pack(values);
  }
}

template <int kDim>
void launch_rope(const RopeAndCache& op, const Launcher& launcher) {
  constexpr int kTeams = kRopeThreads / Pages<kDim>::kKeyChunks;
  const int tokens = op.qkv.rows, kv_heads = op.cache.kv_heads;
  const auto blocks = [&](int team_heads) {
    return ceil_div(int64_t{tokens} * (ceil_div(op.heads, team_heads) + 2 * ceil_div(kv_heads, team_heads)), kTeams);
  };
  const int team_heads = blocks(1) > kRopeBlocks * launcher.multiprocessors ? kRopeHeads : 1;
  launcher("RoPE and the cache write", rope_and_cache<kDim>, blocks(team_heads), kRopeThreads, 0,
           Rope<kDim>{op.qkv.as<Chunk>(), op.q_norm.as<float>(), op.k_norm.as<float>(), op.frequencies.as<float>(),
                      op.batch.positions.as<int32_t>(), op.batch.cache_rows.as<int32_t>(), op.queries.as<Chunk>(),
                      Pages<kDim>(op.cache), tokens, op.heads, kv_heads, op.cache.head_dim, int(op.frequencies.columns),
                      op.epsilon, op.rope_scale, team_heads, ceil_div(op.heads, team_heads),
                      ceil_div(kv_heads, team_heads)});
}

}  // namespace

void load_rope_kernels() {
  for_each_stored_dim([](auto dim) { load_kernel(rope_and_cache<dim>); });
}

}  // namespace attention

void launch(const RopeAndCache& op, const Launcher& launcher) {
  attention::with_stored_dim(op.cache, [&](auto dim) { attention::launch_rope<dim>(op, launcher); });
}

}  // namespace turbo::cuda
