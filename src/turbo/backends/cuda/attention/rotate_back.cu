// A quantised cache holds rotated values, so their weighted sums are rotated back, in place, and then gated.
#include "turbo/backends/cuda/attention/phases.cuh"
#include "turbo/backends/cuda/attention/quantize.cuh"

namespace turbo::cuda::attention {
namespace {

constexpr int kThreads = 128;

__global__ void __launch_bounds__(kThreads)
    rotate_back(Chunk* out, int64_t chunks, const HeadRotation rotation, bool rotated, const Chunk* gate,
                int64_t gate_stride, int row_chunks) {
  const int64_t chunk = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  float values[kChunkDims];
  unpack(chunk < chunks ? out[chunk] : Chunk{}, values);
  if (rotated) rotate(values, rotation);
  if (gate && chunk < chunks) {
    float gates[kChunkDims];
    unpack(gate[chunk / row_chunks * gate_stride + chunk % row_chunks], gates);
#pragma unroll
    for (int i = 0; i < kChunkDims; ++i) values[i] = __fdividef(values[i], 1 + __expf(-gates[i]));
  }
  if (chunk < chunks) out[chunk] = pack(values);
}

}  // namespace

void launch_rotate_back(const Attention& op, const Launcher& launcher) {
  const int64_t chunks = op.out.size() / kChunkDims;
  launcher("attention's rotation", rotate_back, ceil_div(chunks, kThreads), kThreads, 0, op.out.as<Chunk>(), chunks,
           HeadRotation(op.cache.head_dim), op.cache.bits != 16, op.gate.as<Chunk>(), op.gate.stride / kChunkDims,
           int(op.out.columns / kChunkDims));
}

void load_rotate_back_kernel() { load_kernel(rotate_back); }

}  // namespace turbo::cuda::attention
