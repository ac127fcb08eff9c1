#pragma once

#include <cstdint>

// Marks the few functions that host code and CUDA kernels share.
#ifdef __CUDACC__
#define TURBO_HOST_DEVICE __host__ __device__
#else
#define TURBO_HOST_DEVICE
#endif

namespace turbo {

inline constexpr int64_t kMiB = int64_t{1} << 20;
inline constexpr int64_t kGiB = int64_t{1} << 30;

template <class A, class B>
TURBO_HOST_DEVICE constexpr auto ceil_div(A value, B divisor) {
  return (value + divisor - 1) / divisor;
}

template <class A, class B>
TURBO_HOST_DEVICE constexpr auto round_up(A value, B multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace turbo
