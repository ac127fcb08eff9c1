// What a warp or a block works out together. Every thread takes part and gets the result, which is the same from run
// to run: floats are combined in a fixed order, and only counts go through atomics.
#pragma once

#include <cfloat>
#include <cstring>

#include "turbo/backends/cuda/launch.cuh"

namespace turbo::cuda {

// `T` is made of 4-byte fields, and `combine` is commutative.
template <class T, class Combine>
__device__ T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int offset = kWarp / 2; offset > 0; offset /= 2) {
    uint32_t words[sizeof(T) / 4];
    memcpy(words, &value, sizeof(T));
#pragma unroll
    for (uint32_t& word : words) word = __shfl_xor_sync(kAllLanes, word, offset);
    T other;
    memcpy(&other, words, sizeof(T));
    value = combine(value, other);
  }
  return value;
}

template <int Threads, class T, class Combine>
__device__ T block_reduce(T value, Combine combine) {
  __shared__ T of_warp[Threads / kWarp];
  value = warp_reduce(value, combine);
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = of_warp[0];
#pragma unroll 4
  for (int warp = 1; warp < Threads / kWarp; ++warp) value = combine(value, of_warp[warp]);
  __syncthreads();  // before the next call writes
  return value;
}

// Unsigned keys in the order of the floats, with one key for both zeros.
__device__ inline uint32_t key_of(float value) {
  const uint32_t bits = value == 0 ? 0 : __float_as_uint(value);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

__device__ inline float value_of(uint32_t key) { return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key); }

// The k-th largest of the values that the block's threads offer, or -FLT_MAX if there are fewer than k.
// It is found a byte at a time, so `for_each(offer)` is called four times, and must offer the same values each time.
template <int Threads, class ForEach>
__device__ float kth_largest(int k, ForEach for_each) {
  constexpr int kBins = 256, kBinsPerLane = kBins / kWarp;
  static_assert(Threads >= kBins);
  __shared__ int bins[kBins];  // the largest byte first
  __shared__ int found_bin, found_rank;
  uint32_t prefix = 0;
#pragma unroll 1
  for (int shift = 24; shift >= 0; shift -= 8) {
    if (threadIdx.x < kBins) bins[threadIdx.x] = 0;
    __syncthreads();
    for_each([&](float value) {
      const uint32_t leading = key_of(value) >> shift;
      if (leading >> 8 == prefix) atomicAdd(&bins[~leading % kBins], 1);
    });
    __syncthreads();
    if (threadIdx.x < kWarp) {
      int own = 0;
      for (int i = 0; i < kBinsPerLane; ++i) own += bins[threadIdx.x * kBinsPerLane + i];
      int through = own;
      for (unsigned offset = 1; offset < kWarp; offset *= 2) {
        const int earlier = __shfl_up_sync(kAllLanes, through, offset);
        if (threadIdx.x >= offset) through += earlier;
      }
      if (through - own < k && k <= through) {
        int bin = threadIdx.x * kBinsPerLane, rank = k - (through - own);
        while (rank > bins[bin]) rank -= bins[bin++];
        found_bin = bin;
        found_rank = rank;
      } else if (threadIdx.x == kWarp - 1 && through < k) {
        found_bin = -1;
      }
    }
    __syncthreads();
    if (found_bin < 0) return -FLT_MAX;
    prefix = prefix << 8 | (kBins - 1 - found_bin);
    k = found_rank;
  }
  return value_of(prefix);
}

}  // namespace turbo::cuda
