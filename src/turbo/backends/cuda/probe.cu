#include "turbo/backends/cuda/kernels.h"

namespace turbo::cuda {
namespace {

constexpr int kThreads = 256, kLoads = 8;  // in flight in each thread

__global__ void __launch_bounds__(kThreads) read_chunks(const uint4* chunks, int64_t count, int* sink) {
  uint32_t seen = 0;
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const uint4 chunk = __ldg(chunks + min((int64_t{blockIdx.x} * kLoads + i) * kThreads + threadIdx.x, count - 1));
    seen |= chunk.x | chunk.y | chunk.z | chunk.w;
  }
  if (seen == kAllLanes) *sink = 0;  // so that the loads cannot be optimised away
}

}  // namespace

void read_through(const Tensor& bytes, const Launcher& launcher) {
  const int64_t count = bytes.bytes() / sizeof(uint4);
  launcher("the bandwidth probe", read_chunks, ceil_div(count, kThreads * kLoads), kThreads, 0, bytes.as<const uint4>(),
           count, launcher.counters);
}

}  // namespace turbo::cuda
