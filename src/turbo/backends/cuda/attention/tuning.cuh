// The sizes that decide attention's speed. Most kernels are near 255 registers, so check a change for spills.
#pragma once

#include "turbo/backends/cuda/launch.cuh"

namespace turbo::cuda::attention {

// A warp takes kKeys keys at a time, and has as much of their keys and values in flight as kRegisters hold.
template <int kDim>
struct DecodeTuning {
  static constexpr int kKeys = kDim <= (kArch == 70 ? 64 : 128) ? 32 : 16;
  static constexpr int kRegisters = kDim <= 128 ? 128 : 64;
};

// The registers of a multiprocessor hold this many warps: one block of them in a small batch, more in a large one.
inline constexpr int kDecodeWarps = 8;
inline constexpr int kLeastDecodeWarps = 4;
// Up to this many keys, merging the work of several blocks takes longer than it saves.
inline constexpr int kMostUnsplitKeys = 512;
inline constexpr int kLeastSplitKeys = 128;
inline constexpr int kMostSplits = 80;
inline constexpr int kSplitsInFlight = 16;  // as they are merged
// A large batch gets this many blocks a sequence, so that its long sequences can take several.
inline constexpr int kSplitsPerSequence = 2;

// A block takes warps * row_tiles * 16 rows through `keys` keys at a time.
struct FlashTuning {
  int warps;
  int row_tiles;  // two halve a warp's reads of shared memory, which only Turing's slower tensor cores can do without
  int keys;
};

// Where shared memory holds only one block, that block has eight warps if they fit.
// A quantised cache passes through registers on every card, so later ones then take Turing's sizes.
constexpr FlashTuning flash_tuning(int dim, int bits) {
  constexpr FlashTuning kTable[3][4] = {
      // 64         96          128         256
      {{4, 2, 32}, {4, 2, 32}, {8, 2, 32}, {8, 1, 16}},  // Volta
      {{4, 2, 32}, {8, 1, 64}, {8, 1, 32}, {4, 1, 16}},  // Turing
      {{4, 2, 64}, {4, 2, 32}, {4, 2, 32}, {4, 1, 32}},  // later
  };
  return kTable[kArch == 70 ? 0 : kArch == 75 || bits != 16 ? 1 : 2][dim == 256 ? 3 : dim / 32 - 2];
}

// On Hopper, a block takes warpgroups * 64 rows through `keys` keys at a time.
struct HopperTuning {
  int warpgroups;
  int keys;
};

constexpr HopperTuning hopper_tuning(int dim) { return {dim < 128 ? 3 : 2, dim < 256 ? 128 : 64}; }

// RopeAndCache shares a token's heads among blocks until each multiprocessor has this many.
inline constexpr int kRopeBlocks = 32;

}  // namespace turbo::cuda::attention
