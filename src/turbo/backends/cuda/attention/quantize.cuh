// The arithmetic of ops/kv_quantize.h, for heads that lie across a warp, a chunk to a lane. Whole warps call these.
#pragma once

#include "turbo/backends/cuda/attention/pages.cuh"
#include "turbo/backends/cuda/launch.cuh"
#include "turbo/ops/kv_quantize.h"

namespace turbo::cuda::attention {

// A head starts at a lane that is a multiple of rotation.span / kChunkDims.
__device__ inline void rotate(float (&values)[kChunkDims], const HeadRotation& rotation) {
#pragma unroll
  for (int distance = 1; distance < kChunkDims; distance *= 2) {
#pragma unroll
    for (int i = 0; i < kChunkDims; ++i) {
      if (i & distance) continue;
      const float low = values[i], high = values[i + distance];
      values[i] = low + high;
      values[i + distance] = low - high;
    }
  }
#pragma unroll 1
  for (int distance = 1; distance * kChunkDims < rotation.span; distance *= 2) {
    const bool high = threadIdx.x & distance;
#pragma unroll
    for (float& value : values) value = __shfl_xor_sync(kAllLanes, value, distance) + (high ? -value : value);
  }
#pragma unroll
  for (float& value : values) value = __fmul_rn(value, rotation.factor);
}

// Over the lanes of one group.
template <class T, class Combine>
__device__ T reduce_group(T value, Combine combine) {
  static_assert(kKvGroup == 4 * kChunkDims);
  value = combine(value, __shfl_xor_sync(kAllLanes, value, 1));
  return combine(value, __shfl_xor_sync(kAllLanes, value, 2));
}

__device__ inline float peak_of_group(const float (&values)[kChunkDims]) {
  // With the sign as their last bit, floats are ordered by magnitude, and NaN is the largest.
  uint32_t peak = 0;
#pragma unroll
  for (const float value : values) peak = max(peak, __float_as_uint(value) << 1 | __float_as_uint(value) >> 31);
  peak = reduce_group(peak, [](uint32_t a, uint32_t b) { return max(a, b); });
  return __uint_as_float(peak >> 1 | peak << 31);
}

template <int kBits>
struct QuantizedChunk {
  Codes<kBits> codes;
  uint16_t scale;  // of its group
};

template <int kBits>
__device__ QuantizedChunk<kBits> quantize(const float (&values)[kChunkDims]) {
  constexpr int kMiddle = 1 << (kBits - 1);
  const float peak = peak_of_group(values), to_integer = __fdiv_rn(-kKvPeak, peak);
  // NaN converts to 0. So if the peak is zero or not finite, every integer is 0, and the scale is 0 times the peak.
  int integers[kChunkDims];
#pragma unroll
  for (int i = 0; i < kChunkDims; ++i) integers[i] = __float2int_rn(values[i] * to_integer);

  int best_trial = 0;
  float best_step = 0, best_fit = 0;
#pragma unroll 1
  for (int trial = 0; trial < kKvTrials; ++trial) {
    int products = 0, squares = 0;
#pragma unroll
    for (const int integer : integers) {
      const int level = kv_level(integer, trial, kBits);
      products += integer * level;
      squares += level * level;
    }
    const auto add = [](int a, int b) { return a + b; };
    products = reduce_group(products, add);
    squares = reduce_group(squares, add);
    const float step = __fdiv_rn(products, max(squares, 1)), fit = step * products;
    if (fit > best_fit) {
      best_trial = trial;
      best_step = step;
      best_fit = fit;
    }
  }

  uint32_t words[2] = {};
#pragma unroll
  for (int i = 0; i < kChunkDims; ++i) {
    const uint32_t code = kv_level(integers[i], best_trial, kBits) + kMiddle;
    words[code_shift<kBits>(i) / 32] |= code << code_shift<kBits>(i) % 32;
  }
  const half scale = __float2half_rn(best_step * peak * (-float{kMiddle} / kKvPeak));
  QuantizedChunk<kBits> chunk;
  memcpy(&chunk.codes, words, sizeof chunk.codes);
  chunk.scale = __hisinf(scale) ? 0x7e00 : __half_as_ushort(scale);
  return chunk;
}

}  // namespace turbo::cuda::attention
