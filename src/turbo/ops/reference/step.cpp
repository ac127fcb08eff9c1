#include <algorithm>

#include "turbo/ops/reference/kernels.h"

namespace turbo::reference {

void run(const BeginStep& op) {
  const Batch& batch = op.batch;
  int32_t* ids = batch.token_ids.as<int32_t>();
  int32_t* positions = batch.positions.as<int32_t>();
  int32_t* cache_rows = batch.cache_rows.as<int32_t>();
  for (int64_t index = 0; index < batch.sequences.rows; ++index) {
    BatchSequence& sequence = *batch.sequences.row<BatchSequence>(index);
    if (sequence.slot == kPadding) {
      sequence.start = 0;
      positions[sequence.first_token] = cache_rows[sequence.first_token] = kPadding;
      continue;
    }
    const SlotState& slot = *op.slots.row<SlotState>(sequence.slot);
    const int32_t* pages = batch.pages.row<int32_t>(sequence.first_page);
    if (sequence.start == kFromSlot) sequence.start = slot.length;
    for (int32_t offset = 0; offset < sequence.token_count; ++offset) {
      const int32_t token = sequence.first_token + offset, position = sequence.start + offset;
      if (ids[token] == kFromSlot) ids[token] = slot.next_token;
      positions[token] = position;
      cache_rows[token] = pages[position / kPageTokens] * kPageTokens + position % kPageTokens;
    }
  }
}

void run(const CopyBlocks& op) {
  for (int64_t index = 0; index < op.copies.rows; ++index) {
    const BlockCopy& copy = *op.copies.row<BlockCopy>(index);
    std::copy_n(op.pool.row<uint16_t>(copy.source), op.pool.columns, op.pool.row<uint16_t>(copy.target));
  }
}

}  // namespace turbo::reference
