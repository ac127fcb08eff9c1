// Which instances of the two loops are built.
#pragma once

#include "turbo/backends/cuda/gemm/kernel.h"
#include "turbo/backends/cuda/gemm/streaming.cuh"
#include "turbo/backends/cuda/gemm/tiled.cuh"

namespace turbo::cuda {

template <class Loop>
__global__ void __launch_bounds__(Loop::kMaxThreads, Loop::kMinBlocks) gemm(const Product product) {
  extern __shared__ __align__(16) float gemm_shared[];
  Loop::run(product, gemm_shared);
}

template <class Loop>
void add_streaming(std::vector<GemmKernel>& kernels) {
  load_kernel(gemm<Loop>, Loop::kMaxThreads / kWarp * Loop::kSharedBytesPerWarp);
  for (int warps = Loop::kMaxThreads / kWarp; warps >= 2; warps /= 2) {
    kernels.push_back({concat("streaming-", Loop::kRows, "x", Loop::kTokens, "x", Loop::kStripColumns, "-", warps),
                       gemm<Loop>, Loop::kRows, Loop::kTokens, warps * Loop::kStripColumns, warps * kWarp,
                       warps * Loop::kSharedBytesPerWarp});
  }
}

template <class Loop>
void add_tiled(std::vector<GemmKernel>& kernels) {
  load_kernel(gemm<Loop>, Loop::kSharedBytes);
  kernels.push_back(
      {concat("tiled-", Loop::kRows, "x", Loop::kTokens, "x", Loop::kStripColumns, "-", Loop::kMaxThreads / kWarp),
       gemm<Loop>, Loop::kRows, Loop::kTokens, Loop::kTeams * Loop::kStripColumns, Loop::kMaxThreads,
       Loop::kSharedBytes});
}

template <class Format>
std::vector<GemmKernel> load_gemm_kernels() {
  // A strip is as many tiles as the registers can hold twice.
  constexpr bool kDense = Format::kGroup == 0;
  constexpr int kLongStrip = Format::kGroup >= 64 ? 4 : 2, kShortStrip = Format::kBits == 4 ? 2 : 1;
  std::vector<GemmKernel> kernels;
  add_streaming<Streaming<Format, 1, kDense ? 1 : kLongStrip>>(kernels);
  add_streaming<Streaming<Format, 2, kShortStrip>>(kernels);
  // On Hopper, more tokens of a quantised matrix go to hopper/pipelined.cu.
  if constexpr (!Format::kSpreadPairs) {
    add_tiled<Tiled<Format, 4, kShortStrip, 4, 2, kArch == 70 ? 1 : 2>>(kernels);
    add_tiled<Tiled<Format, 8, kLongStrip, 4, 2, 1>>(kernels);
    if constexpr (Format::kBits == 4) add_tiled<Tiled<Format, 8, 2, 4, 1, kArch >= 80 ? 3 : 2>>(kernels);
  }
  return kernels;
}

}  // namespace turbo::cuda
