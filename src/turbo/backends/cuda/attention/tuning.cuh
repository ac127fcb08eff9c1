// The sizes that decide attention's speed. Most kernels are near 255 registers, so check a change for spills.
#pragma once

#include "turbo/backends/cuda/launch.cuh"

namespace turbo::cuda::attention {

// A decoding warp has as much of a step's keys and values in flight as these registers hold. See also decode_plan.h.
constexpr int ring_registers(int dim) { return dim <= 128 ? 128 : 64; }

// How many partial results a thread loads at once: of its block's warps, and of a sequence's splits.
inline constexpr int kWarpsInFlight = 4;
inline constexpr int kSplitsInFlight = 16;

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

// On Hopper, a block takes warpgroups * 64 rows through `keys` keys at a time, with `stages` such steps in shared
// memory.
struct HopperTuning {
  int warpgroups;
  int keys;
  int stages;
  int fetch_registers;  // for a thread of the warpgroup that fetches; the others share the rest
};

constexpr HopperTuning hopper_tuning(int dim) {
  constexpr HopperTuning kTable[] = {
      {3, 128, 2, 32},  // 64
      {2, 128, 2, 72},  // 80
      {3, 64, 3, 32},   // 128
      {2, 64, 2, 40},   // 256
  };
  return kTable[dim == 64 ? 0 : dim == 80 ? 1 : dim == 128 ? 2 : 3];
}

// RopeAndCache shares a token's heads among blocks until each multiprocessor has this many.
inline constexpr int kRopeBlocks = 128;

}  // namespace turbo::cuda::attention
