// Which kernel of flash attention takes a problem.
#pragma once

#include "turbo/backends/cuda/attention/flash_warps.cuh"
#if TURBO_CUDA_ARCH == 90
#include "turbo/backends/cuda/attention/flash_hopper.cuh"
#endif

namespace turbo::cuda::attention {

#if TURBO_CUDA_ARCH == 90
// A quantised cache must pass through registers.
template <class Problem>
using Flash = std::conditional_t<Problem::kBits == 16, hopper::Kernel<Problem>, warps::Kernel<Problem>>;
#else
template <class Problem>
using Flash = warps::Kernel<Problem>;
#endif

}  // namespace turbo::cuda::attention
