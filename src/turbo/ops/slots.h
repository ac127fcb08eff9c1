// The integer work at both ends of a step, which the CPU's loops and CUDA's threads share. Kernels take these by value.
#pragma once

#include "turbo/ops/ops.h"

namespace turbo {

class StepBeginning {
 public:
  explicit StepBeginning(const BeginStep& op)
      : sequences_(op.batch.sequences.as<BatchSequence>()),
        slots_(op.slots.as<SlotState>()),
        pages_(op.batch.pages.as<int32_t>()),
        ids_(op.batch.token_ids.as<int32_t>()),
        positions_(op.batch.positions.as<int32_t>()),
        cache_rows_(op.batch.cache_rows.as<int32_t>()),
        sequence_count_(op.batch.sequences.rows),
        token_count_(op.batch.token_ids.rows),
        round_(op.round) {}

  // The sequence as the op leaves it.
  TURBO_HOST_DEVICE BatchSequence resolve(int index) const {
    BatchSequence sequence = sequences_[index];
    if (sequence.slot == kPadding) {
      sequence.start = 0;
    } else if (round_ != kNoRound) {
      sequence.start = slots_[sequence.slot].length - 1 + round_;
    } else if (sequence.start == kFromSlot) {
      sequence.start = slots_[sequence.slot].length;
      sequence.accepted = slots_[sequence.slot].accepted;
    }
    return sequence;
  }

  // One of `workers` parts of writing what `resolve` gave. The last sequence also takes the tokens that none owns.
  TURBO_HOST_DEVICE void write(int index, const BatchSequence& sequence, int worker, int workers) const {
    if (worker == 0) sequences_[index] = sequence;
    const int count = index + 1 == sequence_count_ ? token_count_ - sequence.first_token : sequence.token_count;
    for (int offset = worker; offset < count; offset += workers) {
      const int token = sequence.first_token + offset, position = sequence.start + offset;
      if (sequence.slot == kPadding || offset >= sequence.token_count) {
        positions_[token] = cache_rows_[token] = kPadding;
        continue;
      }
      if (round_ != kNoRound || ids_[token] == kFromSlot) {
        ids_[token] = slots_[sequence.slot].token(round_ == kNoRound ? offset : round_);
      }
      positions_[token] = position;
      cache_rows_[token] = pages_[sequence.first_page + position / kPageTokens] * kPageTokens + position % kPageTokens;
    }
  }

 private:
  BatchSequence* sequences_;
  const SlotState* slots_;
  const int32_t* pages_;
  int32_t *ids_, *positions_, *cache_rows_;
  int sequence_count_, token_count_, round_;
};

class StepEnding {
 public:
  explicit StepEnding(const Accept& op)
      : rows_(op.rows.as<SampleRow>()),
        chosen_(op.chosen.as<TokenLogprob>()),
        sequences_(op.sequences.as<BatchSequence>()),
        ids_(op.token_ids.as<int32_t>()),
        slots_(op.slots.as<SlotState>()),
        counts_(op.counts.as<uint16_t>()),
        next_ids_(op.next_ids.as<int32_t>()),
        last_tokens_(op.last_tokens.as<int32_t>()),
        vocabulary_(op.counts.columns),
        round_(op.round) {}

  // A sequence's first row does the work of them all.
  TURBO_HOST_DEVICE void accept(int index) const {
    const SampleRow& row = rows_[index];
    if (row.sequence == kPadding || row.drafts > 0) return;
    const BatchSequence sequence = sequences_[row.sequence];
    SlotState& slot = slots_[sequence.slot];
    TokenLogprob* chosen = chosen_ + index;
    const auto usable = [&](int i) { return chosen[i].token < 0 ? 0 : chosen[i].token; };
    if (round_ != kNoRound) {
      slot.drafts[round_] = usable(0);
      return;
    }

    const int certain = sequence.token_count - sequence.drafts, first = sequence.first_token + certain - 1;
    int accepted = 0;
    while (accepted < sequence.drafts && chosen[accepted].token == ids_[first + 1 + accepted]) ++accepted;
    for (int i = 0; i <= accepted; ++i) {
      if (next_ids_) next_ids_[first + i] = usable(i);
      if (row.penalized() && chosen[i].token >= 0 && chosen[i].token < vocabulary_) {
        uint16_t& seen = counts_[sequence.slot * vocabulary_ + chosen[i].token];
        seen = counted(seen);
      }
    }
    for (int i = accepted + 1; i <= sequence.drafts; ++i) chosen[i].token = kRejected;
    if (last_tokens_) last_tokens_[row.sequence] = first + accepted;
    slot.length = sequence.start + certain + accepted;
    slot.next_token = usable(accepted);
    slot.accepted = accepted;
  }

 private:
  const SampleRow* rows_;
  TokenLogprob* chosen_;
  const BatchSequence* sequences_;
  const int32_t* ids_;
  SlotState* slots_;
  uint16_t* counts_;
  int32_t *next_ids_, *last_tokens_;
  int64_t vocabulary_;  // 0 without counts
  int round_;
};

// Where the token of a row of Sample will stand.
struct SampleSite {
  int32_t slot, position;
  // The tokens before it that the slot's counts lack.
  const int32_t* drafts;
  int draft_count;
};

class SampleSites {
 public:
  explicit SampleSites(const Sample& op)
      : sequences_(op.sequences.as<BatchSequence>()),
        ids_(op.token_ids.as<int32_t>()),
        slots_(op.slots.as<SlotState>()),
        round_(op.round) {}

  TURBO_HOST_DEVICE SampleSite of(const SampleRow& row) const {
    const BatchSequence& sequence = sequences_[row.sequence];
    if (round_ != kNoRound) return {sequence.slot, sequence.start + 2, slots_[sequence.slot].drafts, round_};
    const int certain = sequence.token_count - sequence.drafts;
    return {sequence.slot, sequence.start + certain + row.drafts, ids_ + sequence.first_token + certain, row.drafts};
  }

 private:
  const BatchSequence* sequences_;
  const int32_t* ids_;
  const SlotState* slots_;
  int round_;
};

// A token's entry in its slot's counts, had the site's drafts been generated.
TURBO_HOST_DEVICE inline uint16_t seen_at(const SampleSite& site, int32_t token, uint16_t seen) {
  for (int i = 0; i < site.draft_count; ++i) seen = site.drafts[i] == token ? counted(seen) : seen;
  return seen;
}

}  // namespace turbo
