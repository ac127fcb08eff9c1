#include <algorithm>

#include "turbo/backends/cuda/kernels.h"
#include "turbo/ops/slots.h"

namespace turbo::cuda {
namespace {

constexpr int kThreads = 256;

// A block for each sequence. It neither starts early nor lets another, so later kernels may read its tables, and all
// that was written before it, ahead of await_inputs.
__global__ void __launch_bounds__(kThreads) begin_step(const StepBeginning step) {
  const BatchSequence sequence = step.resolve(blockIdx.x);
  __syncthreads();  // every thread has read `start` before one replaces it
  step.write(blockIdx.x, sequence, threadIdx.x, kThreads);
  __threadfence();
}

// A thread for each row.
__global__ void __launch_bounds__(kThreads) accept(const StepEnding step, int rows) {
  await_inputs();
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index < rows) step.accept(index);
}

// The grid is [copies, parts of one]. A block of the pool is `vectors` long.
__global__ void __launch_bounds__(kThreads) copy_blocks(uint4* pool, int64_t vectors, const BlockCopy* copies) {
  const BlockCopy copy = copies[blockIdx.x];
  const uint4* __restrict__ source = pool + copy.source * vectors;
  uint4* __restrict__ target = pool + copy.target * vectors;
  for (int64_t i = blockIdx.y * kThreads + threadIdx.x; i < vectors; i += gridDim.y * kThreads) target[i] = source[i];
}

}  // namespace

void launch(const BeginStep& op, const Launcher& launcher) {
  launcher("BeginStep", begin_step, op.batch.sequences.rows, kThreads, 0, StepBeginning(op));
}

void launch(const Accept& op, const Launcher& launcher) {
  const int rows = static_cast<int>(op.rows.rows);
  launcher.early("Accept", accept, ceil_div(rows, kThreads), kThreads, 0, StepEnding(op), rows);
}

void launch(const CopyBlocks& op, const Launcher& launcher) {
  constexpr int64_t kMostParts = 64;  // with a state's tens of blocks, enough to fill any card
  const int64_t vectors = op.pool.columns * sizeof(half) / sizeof(uint4);
  const dim3 grid(op.copies.rows, std::min(ceil_div(vectors, kThreads), kMostParts));
  launcher("CopyBlocks", copy_blocks, grid, kThreads, 0, op.pool.as<uint4>(), vectors, op.copies.as<BlockCopy>());
}

void load_step_kernels() {
  load_kernel(begin_step);
  load_kernel(accept);
  load_kernel(copy_blocks);
}

}  // namespace turbo::cuda
