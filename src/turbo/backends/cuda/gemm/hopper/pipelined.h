// Hopper's product with quantised weights, for any number of tokens, and for experts too.
#pragma once

#include "turbo/backends/cuda/launch.cuh"
#include "turbo/ops/experts.h"
#include "turbo/ops/ops.h"

namespace turbo::cuda {

inline constexpr int kPipelinedTokens[] = {16, 32, 64, 128};  // of a tile

constexpr int pipelined_tokens_for(int64_t tokens) {
  for (const int size : kPipelinedTokens) {
    if (size >= tokens) return size;
  }
  return 128;
}

// Makes a Linear a product of experts: its matrix is their stack, and x and out have a row for each slot.
struct Grouping {
  const ExpertTile* tiles = nullptr;
  const int* tile_count = nullptr;
  int rows = 0;  // of one expert
};

// `tokens` is one of kPipelinedTokens.
void launch_pipelined(const Linear& op, int tokens, const Launcher& launcher, const Grouping& grouping = {});

void load_pipelined_kernels();

}  // namespace turbo::cuda
