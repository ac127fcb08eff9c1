#pragma once

#include <cuda_runtime.h>

#include "turbo/core/error.h"

namespace turbo::cuda {

// Turns a CUDA status into an exception that says what was being done.
template <class... Parts>
void check(cudaError_t status, const Parts&... doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that an error which is not sticky is not reported again by the next call
  const std::string message = concat("CUDA failed while ", doing..., ": ", cudaGetErrorString(status));
  if (status == cudaErrorMemoryAllocation) throw OutOfMemoryError(message);
  throw DeviceError(message);
}

}  // namespace turbo::cuda
