#pragma once

#include <string>
#include <vector>

#include "turbo/backends/cuda/gemm/product.cuh"

namespace turbo::cuda {

// One way to launch one instance of the streaming or the tiled loop.
struct GemmKernel {
  std::string name;  // without spaces; tuning results refer to it
  void (*function)(Product);
  int rows, tokens;   // of a block
  int round_columns;  // what a block's warps cover with one strip each
  int threads;
  int shared_bytes;
};

// Loads a format's kernels. Each format has a file of its own in instances/, so that they compile side by side.
template <class Format>
std::vector<GemmKernel> load_gemm_kernels();

}  // namespace turbo::cuda
