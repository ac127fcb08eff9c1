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

}  // namespace

void launch(const BeginStep& op, const Launcher& launcher) {
  const Batch& batch = op.batch;
  launcher("BeginStep", begin_step, batch.sequences.rows, kThreads, 0, batch.sequences.as<BatchSequence>(),
           op.slots.as<SlotState>(), batch.pages.as<int32_t>(), batch.token_ids.as<int32_t>(),
           batch.positions.as<int32_t>(), batch.cache_rows.as<int32_t>());
}

void load_step_kernels() { load_kernel(begin_step); }

}  // namespace turbo::cuda
