// The product for a long prefill: CUTLASS's fp16 main loop, on weights that are first expanded if they are quantised.
// Hopper has its own in hopper/large.cu, for dense weights alone.
#pragma once

#include "turbo/backends/cuda/launch.cuh"
#include "turbo/ops/ops.h"

namespace turbo::cuda {

inline constexpr int kLargeTokens = 128;  // of a block
inline constexpr int kLargeRows[] = {128, 256};

// `rows` is one of kLargeRows.
void launch_large(const Linear& op, int rows, const Launcher& launcher);

void load_large_kernels();

}  // namespace turbo::cuda
