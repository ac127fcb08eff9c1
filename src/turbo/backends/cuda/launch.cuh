// How kernels are loaded and launched, and the little that they all share.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "turbo/backends/cuda/status.h"
#include "turbo/core/math.h"
#include "turbo/core/tensor.h"

namespace turbo::cuda {

// A library's kernels follow the architecture that it was built for. Only grid sizes follow the card.
inline constexpr int kArch = TURBO_CUDA_ARCH;
// sm_80's library also serves sm_86 and sm_89.
inline constexpr int kMaxSharedBytes = (kArch == 70 ? 96 : kArch == 75 ? 64 : kArch == 80 ? 99 : 227) * 1024;
inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffff;
inline constexpr int kCounters = 1 << 16;

// Loads a kernel now, which takes device memory, rather than at its first launch, and lets it use `shared_bytes`.
template <class... Parameters>
void load_kernel(void (*kernel)(Parameters...), int shared_bytes = 0) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  if (shared_bytes == 0) return;
  require(shared_bytes + attributes.sharedSizeBytes <= kMaxSharedBytes, "a kernel wants too much shared memory");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes), "granting a kernel ",
        shared_bytes, " bytes of shared memory");
}

// What an op needs to launch its kernels.
struct Launcher {
  cudaStream_t stream;
  int multiprocessors;
  char* scratch;  // the op's own until it ends; its contents are undefined
  int64_t scratch_bytes;
  int* counters;  // [kCounters], all zero between kernels: see `arrives_last`

  template <class... Parameters, class... Arguments>
  void operator()(const char* name, void (*kernel)(Parameters...), dim3 grid, dim3 block, int shared_bytes,
                  const Arguments&... arguments) const {
    launch(false, name, kernel, grid, block, shared_bytes, arguments...);
  }

  // Likewise, for a kernel that calls `await_inputs`. On Hopper it may start while those before it still run.
  template <class... Parameters, class... Arguments>
  void early(const char* name, void (*kernel)(Parameters...), dim3 grid, dim3 block, int shared_bytes,
             const Arguments&... arguments) const {
    launch(can_start_early(), name, kernel, grid, block, shared_bytes, arguments...);
  }

 private:
  static bool can_start_early() {
    constexpr int kFirstToCaptureIt = 12030;  // in a graph
    int driver = 0;
    return kArch == 90 && cudaDriverGetVersion(&driver) == cudaSuccess && driver >= kFirstToCaptureIt;
  }

  template <class... Parameters, class... Arguments>
  void launch(bool starts_early, const char* name, void (*kernel)(Parameters...), dim3 grid, dim3 block,
              int shared_bytes, const Arguments&... arguments) const {
    cudaLaunchAttribute attribute{};
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{grid, block, static_cast<size_t>(shared_bytes), stream, &attribute, starts_early};
    check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching ", name);
  }
};

// Lets the next kernel start, and waits until all earlier ones have ended. Before this, a kernel that was launched
// `early` may only read weights, and no block of it may return. What those kernels wrote is then read by plain loads or
// __ldcg: the compiler may move a read-only load (__ldg, or through const __restrict__) above the wait.
__device__ inline void await_inputs() {
#if TURBO_CUDA_ARCH == 90
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// All threads of `blocks` blocks call this after writing their partial results. It is true in the block that came
// last, which may then read them all with __ldcg. So no block waits on another, and the counter is left at zero.
__device__ inline bool arrives_last(int* counter, int blocks) {
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0 && threadIdx.y == 0) {
    __threadfence();
    last = atomicAdd(counter, 1) == blocks - 1;
    if (last) *counter = 0;
    __threadfence();
  }
  return __syncthreads_or(last);
}

// Over each aligned run of `Lanes` lanes; every lane gets the result.
template <int Lanes = kWarp>
__device__ inline float warp_sum(float value) {
#pragma unroll
  for (int offset = Lanes / 2; offset > 0; offset /= 2) value += __shfl_xor_sync(kAllLanes, value, offset);
  return value;
}

template <int Lanes = kWarp>
__device__ inline float warp_max(float value) {
#pragma unroll
  for (int offset = Lanes / 2; offset > 0; offset /= 2) value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, offset));
  return value;
}

// Two halves in one register, the first in the low bits.
__device__ inline uint32_t as_bits(half2 pair) { return reinterpret_cast<const uint32_t&>(pair); }
__device__ inline half2 as_half2(uint32_t bits) { return reinterpret_cast<const half2&>(bits); }
__device__ inline uint32_t pack_halves(float first, float second) { return as_bits(__floats2half2_rn(first, second)); }

}  // namespace turbo::cuda
