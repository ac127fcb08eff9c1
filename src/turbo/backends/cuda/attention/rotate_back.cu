// A quantised cache holds rotated values, so their weighted sums are rotated back, in place. A thread takes a chunk.
#include "turbo/backends/cuda/attention/phases.cuh"
#include "turbo/backends/cuda/attention/quantize.cuh"

namespace turbo::cuda::attention {
namespace {

constexpr int kThreads = 128;

__global__ void __launch_bounds__(kThreads) rotate_back(Chunk* out, int64_t chunks, const HeadRotation rotation) {
  const int64_t chunk = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  float values[kChunkDims];
  unpack(chunk < chunks ? out[chunk] : Chunk{}, values);
  rotate(values, rotation);
  if (chunk < chunks) out[chunk] = pack(values);
}

}  // namespace

void launch_rotate_back(const Attention& op, const Launcher& launcher) {
  const int64_t chunks = op.out.size() / kChunkDims;
  launcher("attention's rotation", rotate_back, ceil_div(chunks, kThreads), kThreads, 0, op.out.as<Chunk>(), chunks,
           HeadRotation(op.cache.head_dim));
}

void load_rotate_back_kernel() { load_kernel(rotate_back); }

}  // namespace turbo::cuda::attention
