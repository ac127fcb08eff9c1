// Reading the slabs of a cache of 8 or 4 bits: codes and scales are loaded, and become fp16 once they are needed.
#pragma once

#include "turbo/backends/cuda/attention/pages.cuh"
#include "turbo/backends/cuda/launch.cuh"

namespace turbo::cuda::attention {

// A chunk's codes as two words, each of which holds four dimensions in the way that `expand` wants.
__device__ inline uint2 split_codes(uint2 codes) { return codes; }
__device__ inline uint2 split_codes(uint32_t codes) { return {codes, codes >> 8}; }

// Four dimensions in fp16, with the scale in the low bits of `scale`. In the low bits of fp16's 8, a byte is worth a
// 128th of itself, and in those of 128 a nibble an eighth. So only the product with the scale is rounded.
template <int kBits>
__device__ uint2 expand(uint32_t codes, uint32_t scale) {
  constexpr uint32_t k8 = 0x48004800, k128 = 0x58005800;
  const auto scaled = [&](uint32_t pair, float middle) {
    return as_bits(__hmul2(__hsub2(as_half2(pair), __float2half2_rn(middle)), __low2half2(as_half2(scale))));
  };
  if constexpr (kBits == 8) {
    return {scaled(__byte_perm(codes, k8, 0x5150), 9), scaled(__byte_perm(codes, k8, 0x5352), 9)};
  } else {
    return {scaled((codes & 0x000f000f) | k128, 129), scaled((codes & 0x00f000f0) | k8, 9)};
  }
}

// Any codes are finite, so a scale of 0 makes zeros of a token that was never written.
template <int kBits>
__device__ Chunk expand_chunk(Codes<kBits> codes, uint32_t scale) {
  const uint2 words = split_codes(codes), low = expand<kBits>(words.x, scale), high = expand<kBits>(words.y, scale);
  return {low.x, low.y, high.x, high.y};
}

}  // namespace turbo::cuda::attention
