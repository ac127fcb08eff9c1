// RopeAndCache for one head, which a team of stored_dim / 8 lanes holds, a chunk to a lane.
#pragma once

#include "turbo/backends/cuda/attention/quantize.cuh"
#include "turbo/backends/cuda/attention/rows.cuh"

namespace turbo::cuda::attention {

// {cos, sin}. The fast intrinsics are exact only near zero, and sincosf's own reduction needs local memory. Here the
// first fmaf is exact, and the second adds what 2 pi loses as a float.
__device__ inline float2 unit_vector(float angle) {
  constexpr double kTurn = 2 * M_PI;
  constexpr float kHigh = kTurn, kLow = kTurn - double{kHigh};
  const float turns = rintf(angle * float{1 / kTurn});
  const float rest = fmaf(turns, -kLow, fmaf(turns, -kHigh, angle));
  return {__cosf(rest), __sinf(rest)};
}

// Through this a warp's lanes reach the other dimension of each pair.
struct RopeExchange {
  float normed[kChunkDims][kWarp];
};

template <int kDim, int kBits>
class Rope {
 public:
  static constexpr int kLanes = kDim / kChunkDims;

  // A lane's weights of a head's norm.
  struct Norm {
    float4 weights[2];
  };

  // What each of a lane's dimensions becomes, in all of a token's heads: own * itself + other * its partner.
  struct Turn {
    float own[kChunkDims];
    float other[kChunkDims];
  };

  explicit Rope(const RopeAndCache& op)
      : heads(op.heads),
        kv_heads(op.cache.kv_heads),
        pages(op.cache),
        qkv_(op.qkv, op.cache.head_dim),
        q_norm_(op.q_norm.as<float4>()),
        k_norm_(op.k_norm.as<float4>()),
        frequencies_(op.frequencies.as<float>()),
        positions_(op.batch.positions.as<int32_t>()),
        cache_rows_(op.batch.cache_rows.as<int32_t>()),
        shifts_(op.batch.rope_shifts.as<int32_t>()),
        sections_(op.sections),
        pairs_(op.frequencies.columns),
        epsilon_(op.epsilon),
        scale_(op.rope_scale),
        rotation_(op.cache.head_dim) {}

  static __device__ int chunk() { return threadIdx.x % kLanes; }

  __device__ Chunk load(Head head) const { return chunk() < qkv_.chunks ? qkv_[head][chunk()] : Chunk{}; }

  // These three read only weights and BeginStep's tables, so they may come before await_inputs.
  __device__ int cache_row(int token) const { return __ldcg(cache_rows_ + token); }

  __device__ Norm norm(int head) const {
    const float4* weights = norm_of(head);
    if (!weights || chunk() >= qkv_.chunks) return {{{1, 1, 1, 1}, {1, 1, 1, 1}}};
    return {{weights[2 * chunk()], weights[2 * chunk() + 1]}};
  }

  __device__ Turn turn(int token) const {
    const int position = __ldcg(positions_ + token);
    int shifts[kRopeAxes] = {};
    float frequencies[kChunkDims];
#pragma unroll
    for (int i = 0; i < kChunkDims; ++i) frequencies[i] = turned(i) ? frequencies_[pair(i)] : 0;
    float positions[kChunkDims];
    if (shifts_) {
#pragma unroll
      for (int axis = 0; axis < kRopeAxes; ++axis) shifts[axis] = __ldcg(shifts_ + token * kRopeAxes + axis);
#pragma unroll
      for (int i = 0; i < kChunkDims; ++i) {
        const int axis = sections_.axis(pair(i));
        positions[i] = position + (axis == 0 ? shifts[0] : axis == 1 ? shifts[1] : shifts[2]);
      }
    } else {
#pragma unroll
      for (float& same : positions) same = position;
    }
    Turn turn;
#pragma unroll
    for (int i = 0; i < kChunkDims; ++i) {
      const float2 unit = unit_vector(__fmul_rn(positions[i], frequencies[i]));
      turn.own[i] = turned(i) ? unit.x * scale_ : 1;
      turn.other[i] = turned(i) ? (leads(i) ? -unit.y : unit.y) * scale_ : 0;
    }
    return turn;
  }

  // Returns a query. A key or a value goes to `cache_row`, unless that is kPadding. Whole warps call this.
  __device__ Chunk apply(int head, const Chunk& input, const Norm& norm, const Turn& turn, int cache_row,
                         RopeExchange& exchange) const {
    const bool is_query = head < heads, is_value = head >= heads + kv_heads;
    float values[kChunkDims], weights[kChunkDims], squares = 0;
    unpack(input, values);
    memcpy(weights, norm.weights, sizeof weights);
#pragma unroll
    for (const float value : values) squares += value * value;
    const float mean = __fdividef(warp_sum<kLanes>(squares), qkv_.chunks * kChunkDims);
    const float factor = norm_of(head) ? rsqrtf(mean + epsilon_) : 1;
    const unsigned lane = threadIdx.x % kWarp;
#pragma unroll
    for (int i = 0; i < kChunkDims; ++i) exchange.normed[i][lane] = values[i] *= factor * weights[i];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kChunkDims; ++i) {
      const unsigned partner = !turned(i) ? dim(i) : leads(i) ? dim(i) + pairs_ : dim(i) - pairs_;
      const float theirs = exchange.normed[partner % kChunkDims][lane - chunk() + partner / kChunkDims];
      values[i] = values[i] * turn.own[i] + theirs * turn.other[i];
    }
    __syncwarp();

    const Chunk halves = is_value ? input : pack(values);
    const bool cached = !is_query && cache_row != kPadding;
    const unsigned offset = unsigned(cache_row) % kPageTokens, key = offset % kSlabRows;
    const unsigned place = place_in_slab(key, chunk() % kRowChunks);
    Chunk* slab = pages.template keys<kBits>(unsigned(cache_row) / kPageTokens, head - heads - is_value * kv_heads,
                                             offset - key) +
                  (is_value * kKeysToValues<kDim, kBits> + chunk() / kRowChunks * kSlabStride<kBits>);
    if constexpr (kBits == 16) {
      if (cached) slab[place] = halves;
      return halves;
    } else {
      if (!is_query) unpack(halves, values);
      rotate(values, rotation_);
      if (__any_sync(kAllLanes, cached)) {
        const QuantizedChunk<kBits> quantized = quantize<kBits>(values);
        auto& stored = *reinterpret_cast<QuantizedSlab<kBits>*>(slab);
        if (cached) stored.codes[place] = quantized.codes;
        if (cached && chunk() % kRowChunks == 0) stored.scales[key] = quantized.scale;
      }
      return pack(values);
    }
  }

  int heads, kv_heads;
  Pages<kDim> pages;

 private:
  static __device__ int dim(int i) { return chunk() * kChunkDims + i; }
  __device__ bool leads(int i) const { return dim(i) < pairs_; }
  __device__ bool turned(int i) const { return dim(i) < 2 * pairs_; }
  __device__ int pair(int i) const { return leads(i) ? dim(i) : dim(i) - pairs_; }
  __device__ const float4* norm_of(int head) const { return head < heads ? q_norm_ : k_norm_; }

  Heads qkv_;
  const float4* q_norm_;
  const float4* k_norm_;
  const float* frequencies_;
  const int32_t* positions_;
  const int32_t* cache_rows_;
  const int32_t* shifts_;
  RopeSections sections_;
  int pairs_;
  float epsilon_, scale_;
  HeadRotation rotation_;
};

}  // namespace turbo::cuda::attention
