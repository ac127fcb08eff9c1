// The order of a page's keys and values.
//
// A tile is [kPageTokens / 16][stored_dim / 32] slabs, and a slab is 16 keys by 32 dimensions: 64 chunks, each of eight
// consecutive dimensions of one key. So a run of 16 keys is contiguous, and shared memory takes it as it is.
// With 8 or 4 bits, a slab is the codes of the same chunks in the same order, and then a scale for each key.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "turbo/backends/cuda/launch.cuh"
#include "turbo/ops/kv_layout.h"

namespace turbo::cuda::attention {

using Chunk = uint4;

inline constexpr int kChunkDims = 8;
inline constexpr int kSlabRows = 16;
inline constexpr int kSlabDims = 32;
inline constexpr int kRowChunks = kSlabDims / kChunkDims;
inline constexpr int kSlabChunks = kSlabRows * kRowChunks;

// Where a chunk stands in its slab, and which stands at a place. The eight lanes that fragments.cuh serves together
// then read whole sectors of global memory, and all 32 banks of shared memory.
#if TURBO_CUDA_ARCH == 70
__device__ inline unsigned place_in_slab(unsigned key, unsigned chunk) { return key / 8 * 32 + chunk * 8 + key % 8; }
__device__ inline int key_at(unsigned place) { return place / 32 * 8 + place % 8; }
__device__ inline int chunk_at(unsigned place) { return place / 8 % 4; }
#else
__device__ inline unsigned place_in_slab(unsigned key, unsigned chunk) { return key * 4 + (chunk ^ key / 2 % 4); }
__device__ inline int key_at(unsigned place) { return place / 4; }
__device__ inline int chunk_at(unsigned place) { return (place ^ place / 8) % 4; }
#endif

// A chunk's codes, and where among their bits dimension i lies. With 4 bits, a mask picks a pair of dimensions.
template <int kBits>
using Codes = std::conditional_t<kBits == 8, uint2, uint32_t>;

template <int kBits>
__device__ constexpr int code_shift(int i) {
  return kBits == 8 ? 8 * i : i % 2 * 16 + i / 2 * 4;
}

template <int kBits>
struct alignas(Chunk) QuantizedSlab {
  static_assert(kSlabDims == kKvGroup);
  Codes<kBits> codes[kSlabChunks];
  uint16_t scales[kSlabRows];  // fp16
};

// From one slab of a page to the next, in units of a Chunk's size.
template <int kBits>
inline constexpr int kSlabStride = kBits == 16 ? kSlabChunks : sizeof(QuantizedSlab<kBits>) / sizeof(Chunk);

template <int kDim, int kBits>
inline constexpr int kKeysToValues = kPageTokens / kSlabRows * (kDim / kSlabDims) * kSlabStride<kBits>;

template <int kDim>
struct Pages {
  static constexpr int kKeyChunks = kDim / kChunkDims;

  explicit Pages(const KvCache& cache) : data(cache.pages.as<Chunk>()), stride(cache.pages.stride / kChunkDims) {}

  // The slabs of the keys from `offset` on, which is a multiple of 16. Their values are kKeysToValues further.
  template <int kBits>
  __device__ Chunk* keys(unsigned page, unsigned kv_head, unsigned offset) const {
    constexpr int kTile = kKeysToValues<kDim, kBits>;
    static_assert(2 * kTile * kChunkDims == kv_page_elements(1, kDim, kBits));
    const unsigned before = kBits == 16 ? offset * kKeyChunks : offset * kTile / kPageTokens;
    return data + (uint64_t{page} * stride + (kv_head * 2 * kTile + before));
  }

  Chunk* data;
  uint32_t stride;  // from one page to the next
};

__device__ inline void unpack(const Chunk& chunk, float (&values)[kChunkDims]) {
  half halves[kChunkDims];
  memcpy(halves, &chunk, sizeof chunk);
#pragma unroll
  for (int i = 0; i < kChunkDims; ++i) values[i] = __half2float(halves[i]);
}

__device__ inline Chunk pack(const float (&values)[kChunkDims]) {
  return {pack_halves(values[0], values[1]), pack_halves(values[2], values[3]), pack_halves(values[4], values[5]),
          pack_halves(values[6], values[7])};
}

// Starts a copy to shared memory, of zeros if the chunk is not `wanted`. From sm_80 on.
__device__ inline void copy_async(Chunk* to, const Chunk* from, bool wanted) {
  const unsigned address = __cvta_generic_to_shared(to);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(wanted ? 16 : 0)
               : "memory");
}

// Calls `body` with each stored_dim and each number of bits, as compile-time constants.
template <class Body>
void for_each_layout(Body body) {
  const auto with_each_bits = [&](auto dim) {
    body(dim, std::integral_constant<int, 16>{});
    body(dim, std::integral_constant<int, 8>{});
    body(dim, std::integral_constant<int, 4>{});
  };
  with_each_bits(std::integral_constant<int, 64>{});
  with_each_bits(std::integral_constant<int, 128>{});
  with_each_bits(std::integral_constant<int, 256>{});
}

template <class Body>
void with_layout(const KvCache& cache, Body body) {
  for_each_layout([&](auto dim, auto bits) {
    if (dim == cache.stored_dim && bits == cache.bits) body(dim, bits);
  });
}

}  // namespace turbo::cuda::attention
