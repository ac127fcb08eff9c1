// What Hopper's products share. A block stays on its multiprocessor and takes one tile after another, so that its
// copies run ahead into the next tile while the last is stored.
#pragma once

#include "turbo/backends/cuda/launch.cuh"

namespace turbo::cuda {

inline constexpr int kWarpgroup = 4 * kWarp;
// What each thread keeps, when two warpgroups that multiply take registers from the one that copies.
inline constexpr int kCopyingRegisters = 40, kMultiplyingRegisters = 232;

// Tiles are numbered through one band of tokens after another. Those that run together then share their weights, and
// the band's inputs stay in the L2 cache.
struct TileOrder {
  static constexpr int kBand = 8;

  struct Place {
    int token_block, row_block;
  };

  __host__ __device__ int tiles() const { return token_blocks * row_blocks; }

  __device__ Place place(int tile) const {
    const int first = tile / (kBand * row_blocks) * kBand, height = min(kBand, token_blocks - first);
    const int within = tile - first * row_blocks;
    return {first + within % height, within / height};
  }

  int token_blocks, row_blocks;
};

}  // namespace turbo::cuda
