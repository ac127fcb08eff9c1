// Arithmetic on the four floats that a thread loads at once.
#pragma once

#include "turbo/backends/cuda/launch.cuh"

namespace turbo::cuda {

__device__ inline float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
__device__ inline float4 operator-(float4 a, float4 b) { return {a.x - b.x, a.y - b.y, a.z - b.z, a.w - b.w}; }
__device__ inline float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
__device__ inline float4 operator*(float a, float4 b) { return {a * b.x, a * b.y, a * b.z, a * b.w}; }

// To and from four halves.
__device__ inline uint2 narrowed(float4 x) { return {pack_halves(x.x, x.y), pack_halves(x.z, x.w)}; }
__device__ inline float4 widened(uint2 bits) {
  const float2 low = __half22float2(as_half2(bits.x)), high = __half22float2(as_half2(bits.y));
  return {low.x, low.y, high.x, high.y};
}

}  // namespace turbo::cuda
