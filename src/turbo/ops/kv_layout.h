#pragma once

#include <cstdint>

#include "turbo/core/tensor.h"

namespace turbo {

inline constexpr int kPageTokens = 64;
inline constexpr int kMaxHeadDim = 256;

// One attention layer's share of the cache. A row of `pages` holds [kv_heads][keys, values] tiles, each of
// kPageTokens * stored_dim fp16 values, in an order that is the back end's own.
// What no token has been written to may hold anything, NaN included.
struct KvCache {
  Tensor pages;  // [pages, kv_heads * 2 * kPageTokens * stored_dim] f16: some columns of the pool
  int kv_heads = 0;
  int head_dim = 0;    // a multiple of 8
  int stored_dim = 0;  // head_dim, padded as Footprint::stored_head_dim says
};

constexpr int64_t kv_page_elements(int kv_heads, int stored_dim) {
  return int64_t{kv_heads} * 2 * kPageTokens * stored_dim;
}

}  // namespace turbo
