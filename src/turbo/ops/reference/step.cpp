#include <algorithm>

#include "turbo/ops/reference/kernels.h"

namespace turbo::reference {

void run(const BeginStep& op) {
  const Batch& batch = op.batch;
  int32_t* ids = batch.token_ids.as<int32_t>();
  int32_t* positions = batch.positions.as<int32_t>();
  int32_t* cache_rows = batch.cache_rows.as<int32_t>();
  std::fill_n(positions, batch.positions.rows, kPadding);
  std::fill_n(cache_rows, batch.cache_rows.rows, kPadding);
  for (int64_t index = 0; index < batch.sequences.rows; ++index) {
    BatchSequence& sequence = *batch.sequences.row<BatchSequence>(index);
    if (sequence.slot == kPadding) {
      sequence.start = 0;
      continue;
    }
    const SlotState& slot = *op.slots.row<SlotState>(sequence.slot);
    const int32_t* pages = batch.pages.row<int32_t>(sequence.first_page);
    if (op.round != kNoRound) {
      sequence.start = slot.length - 1 + op.round;
      ids[sequence.first_token] = slot.token(op.round);
    } else if (sequence.start == kFromSlot) {
      sequence.start = slot.length;
      sequence.accepted = slot.accepted;
    }
    for (int32_t offset = 0; offset < sequence.token_count; ++offset) {
      const int32_t token = sequence.first_token + offset, position = sequence.start + offset;
      if (ids[token] == kFromSlot) ids[token] = slot.token(offset);
      positions[token] = position;
      cache_rows[token] = pages[position / kPageTokens] * kPageTokens + position % kPageTokens;
    }
  }
}

void run(const Accept& op) {
  bool stands = false;  // whether all the drafts that a row follows were accepted
  for (int64_t index = 0; index < op.rows.rows; ++index) {
    const SampleRow& row = *op.rows.row<SampleRow>(index);
    if (row.sequence == kPadding) continue;
    const BatchSequence& sequence = *op.sequences.row<BatchSequence>(row.sequence);
    SlotState& slot = *op.slots.row<SlotState>(sequence.slot);
    int32_t& chosen = op.chosen.row<TokenLogprob>(index)->token;
    if (op.round != kNoRound) {
      slot.drafts[op.round] = std::max(chosen, 0);
      continue;
    }
    const int32_t followed = sequence.token_count - sequence.drafts + row.drafts;
    const int32_t last = sequence.first_token + followed - 1;
    stands = row.drafts == 0 ||
             (stands && op.token_ids.as<int32_t>()[last] == op.chosen.row<TokenLogprob>(index - 1)->token);
    if (!stands) {
      chosen = kRejected;
      continue;
    }
    slot.length = sequence.start + followed;
    slot.next_token = std::max(chosen, 0);
    slot.accepted = row.drafts;
    if (op.next_ids) op.next_ids.as<int32_t>()[last] = slot.next_token;
    if (op.last_tokens) op.last_tokens.as<int32_t>()[row.sequence] = last;
    if (row.penalized() && chosen >= 0 && chosen < op.counts.columns) {
      uint16_t& seen = op.counts.row<uint16_t>(sequence.slot)[chosen];
      if ((seen & kCountMask) < kCountMask) ++seen;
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
