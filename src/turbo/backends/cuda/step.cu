#include <algorithm>

#include "turbo/backends/cuda/kernels.h"

namespace turbo::cuda {
namespace {

constexpr int kThreads = 256;

// A block for each sequence.
__global__ void __launch_bounds__(kThreads)
    begin_step(BatchSequence* sequences, const SlotState* slots, const int32_t* pages, int32_t* ids, int32_t* positions,
               int32_t* cache_rows) {
  const BatchSequence sequence = sequences[blockIdx.x];
  __syncthreads();  // every thread has read `start` before one replaces it
  if (sequence.slot == kPadding) {
    if (threadIdx.x > 0) return;
    sequences[blockIdx.x].start = 0;
    positions[sequence.first_token] = cache_rows[sequence.first_token] = kPadding;
    return;
  }
  const SlotState slot = slots[sequence.slot];
  const int start = sequence.start == kFromSlot ? slot.length : sequence.start;
  if (threadIdx.x == 0) sequences[blockIdx.x].start = start;
  for (int offset = threadIdx.x; offset < sequence.token_count; offset += kThreads) {
    const int token = sequence.first_token + offset, position = start + offset;
    if (ids[token] == kFromSlot) ids[token] = slot.next_token;
    positions[token] = position;
    cache_rows[token] = pages[sequence.first_page + position / kPageTokens] * kPageTokens + position % kPageTokens;
  }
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
  const Batch& batch = op.batch;
  launcher("BeginStep", begin_step, batch.sequences.rows, kThreads, 0, batch.sequences.as<BatchSequence>(),
           op.slots.as<SlotState>(), batch.pages.as<int32_t>(), batch.token_ids.as<int32_t>(),
           batch.positions.as<int32_t>(), batch.cache_rows.as<int32_t>());
}

void launch(const CopyBlocks& op, const Launcher& launcher) {
  constexpr int64_t kMostParts = 64;  // with a state's tens of blocks, enough to fill any card
  const int64_t vectors = op.pool.columns * sizeof(half) / sizeof(uint4);
  const dim3 grid(op.copies.rows, std::min(ceil_div(vectors, kThreads), kMostParts));
  launcher("CopyBlocks", copy_blocks, grid, kThreads, 0, op.pool.as<uint4>(), vectors, op.copies.as<BlockCopy>());
}

void load_step_kernels() {
  load_kernel(begin_step);
  load_kernel(copy_blocks);
}

}  // namespace turbo::cuda
