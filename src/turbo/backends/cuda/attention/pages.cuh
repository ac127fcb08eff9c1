// The order of a page's keys and values.
//
// A tile is [kPageTokens / 16][stored_dim / 32] slabs, and a slab is 16 keys by 32 dimensions: 64 chunks, each of eight
// consecutive dimensions of one key. So a run of 16 keys is contiguous, and shared memory takes it as it is.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "turbo/ops/kv_layout.h"

namespace turbo::cuda::attention {

using Chunk = uint4;

inline constexpr int kChunkDims = 8;
inline constexpr int kSlabRows = 16;
inline constexpr int kSlabDims = 32;
inline constexpr int kRowChunks = kSlabDims / kChunkDims;
inline constexpr int kSlabChunks = kSlabRows * kRowChunks;

// Where a chunk stands in its slab, and whose key stands at a place. The eight lanes that fragments.cuh serves together
// then read whole sectors of global memory, and all 32 banks of shared memory.
#if TURBO_CUDA_ARCH == 70
__device__ inline unsigned place_in_slab(unsigned key, unsigned chunk) { return key / 8 * 32 + chunk * 8 + key % 8; }
__device__ inline int key_at(unsigned place) { return place / 32 * 8 + place % 8; }
#else
__device__ inline unsigned place_in_slab(unsigned key, unsigned chunk) { return key * 4 + (chunk ^ key / 2 % 4); }
__device__ inline int key_at(unsigned place) { return place / 4; }
#endif

template <int kDim>
struct Pages {
  static constexpr int kKeyChunks = kDim / kChunkDims;
  static constexpr int kKeysToValues = kPageTokens * kKeyChunks;

  explicit Pages(const KvCache& cache) : data(cache.pages.as<Chunk>()), stride(cache.pages.stride / kChunkDims) {}

  // The slabs of the keys from `offset` on, which is a multiple of 16. Their values are kKeysToValues further.
  __device__ Chunk* keys(unsigned page, unsigned kv_head, unsigned offset) const {
    return data + (uint64_t{page} * stride + (kv_head * 2 * kKeysToValues + offset * kKeyChunks));
  }

  Chunk* data;
  uint32_t stride;  // from one page to the next
};

// Calls `body` with each stored_dim, as a compile-time constant.
template <class Body>
void for_each_stored_dim(Body body) {
  body(std::integral_constant<int, 64>{});
  body(std::integral_constant<int, 128>{});
  body(std::integral_constant<int, 256>{});
}

template <class Body>
void with_stored_dim(const KvCache& cache, Body body) {
  for_each_stored_dim([&](auto dim) {
    if (dim == cache.stored_dim) body(dim);
  });
}

}  // namespace turbo::cuda::attention
