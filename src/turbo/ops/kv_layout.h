#pragma once

#include <cstdint>

#include "turbo/core/tensor.h"

namespace turbo {

inline constexpr int kPageTokens = 64;
inline constexpr int kMaxHeadDim = 256;
// In a cache of 8 or 4 bits, this many dimensions of a token share an fp16 scale.
inline constexpr int kKvGroup = 32;

// One attention layer's share of the cache. A row of `pages` holds [kv_heads][keys, values] tiles, each of
// kPageTokens * stored_dim numbers and their scales, if they have any, in an order that is the back end's own.
// What no token has been written to may hold anything, NaN included.
struct KvCache {
  Tensor pages;  // [pages, kv_page_elements] f16: some columns of the pool
  int kv_heads = 0;
  int head_dim = 0;    // a multiple of 8
  int stored_dim = 0;  // head_dim, padded as Footprint::stored_dim says
  int bits = 16;       // 16 for fp16; or 8 or 4, as ops/kv_quantize.h says
};

// In units of two bytes. A page's bytes are a multiple of 256.
constexpr int64_t kv_page_elements(int kv_heads, int stored_dim, int bits = 16) {
  const int scales = bits == 16 ? 0 : stored_dim / kKvGroup;
  return int64_t{kv_heads} * 2 * kPageTokens * (stored_dim * bits / 16 + scales);
}

}  // namespace turbo
