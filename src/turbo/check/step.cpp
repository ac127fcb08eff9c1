#include "turbo/check/step.h"

#include <algorithm>

#include "turbo/check/compare.h"
#include "turbo/check/random.h"

namespace turbo::check {
namespace {

constexpr int kLongestHistory = 300, kVocabulary = 150000;

}  // namespace

Batch make_batch(Rig& rig, const std::vector<BatchSequence>& sequences, const std::vector<int32_t>& pages,
                 const std::vector<int32_t>& token_ids) {
  Batch batch;
  batch.sequences = rig.records("sequences", sequences);
  batch.pages = rig.records("pages", pages);
  batch.token_ids = rig.records("token_ids", token_ids);
  batch.positions = rig.blank("positions", DType::i32, token_ids.size(), 1);
  batch.cache_rows = rig.blank("cache_rows", DType::i32, token_ids.size(), 1);
  for (const BatchSequence& sequence : sequences) {
    if (batch.longest == 0 && sequence.token_count == 1 + sequence.drafts) {
      ++batch.decoding;
      batch.width = std::max(batch.width, sequence.token_count);
    } else {
      batch.longest = std::max(batch.longest, sequence.token_count);
    }
  }
  return batch;
}

std::string name_of(const StepCase& spec) {
  std::string name = concat("decoding_", spec.decoding);
  for (const int chunk : spec.chunks) name += concat("_chunk_", chunk);
  if (spec.drafts > 0) name += concat("_drafts_", spec.drafts);
  return spec.round == kNoRound ? name : concat(name, "_round_", spec.round);
}

std::vector<StepCase> step_cases() {
  return {{1, {}},
          {33, {}},
          {300, {}},
          {0, {2}},
          {0, {64, 1, 65}},
          {9, {255, 256, 257}},
          {2, {2100, 3}},
          {1, {}, 3},
          {10, {}, kMaxDrafts},
          {7, {}, 0, 0},
          {7, {}, 0, kMaxDrafts - 1}};
}

StepCheck::StepCheck(const StepCase& spec) : round_(spec.round) {
  Random random(name_of(spec));
  std::vector<int> counts;
  for (int i = 0; i < spec.decoding; ++i) counts.push_back(1 + spec.drafts - i % (spec.drafts + 1));
  counts.insert(counts.end(), spec.chunks.begin(), spec.chunks.end());
  const std::vector<int32_t> slots = random.permutation(counts.size());
  slots_.resize(counts.size());
  for (SlotState& slot : slots_) {
    slot = {1 + random.below(kLongestHistory - kMaxDrafts), random.below(kVocabulary), random.below(kMaxDrafts + 1)};
    for (int32_t& draft : slot.drafts) draft = random.below(kVocabulary);
  }

  for (int i = 0; i < static_cast<int>(counts.size()); ++i) {
    const int32_t first_token = token_ids_.size(), first_page = pages_.size();
    if (i < spec.decoding && i % 5 == 4) {
      sequences_.push_back({kPadding, first_token, 1, kFromSlot, 0});
      token_ids_.push_back(0);
      continue;
    }
    const bool from_slot = i % 3 != 1;
    sequences_.push_back({slots[i], first_token, counts[i], from_slot ? kFromSlot : random.below(kLongestHistory),
                          first_page, i < spec.decoding ? counts[i] - 1 : 0});
    for (int token = 0; token < counts[i]; ++token) token_ids_.push_back(random.below(kVocabulary));
    if (from_slot) std::fill_n(&token_ids_[first_token], i % 2 == 0 ? 1 + sequences_.back().drafts : 1, kFromSlot);
    for (int page = 0; page * kPageTokens < kLongestHistory + counts[i]; ++page) {
      pages_.push_back(random.below(1 << 20));
    }
  }
  if (spec.drafts > 0) token_ids_.resize(spec.decoding * (1 + spec.drafts));
  expected_ = compute(*open_reference(limits()));
}

OpLimits StepCheck::limits() const {
  OpLimits limits;
  limits.tokens = token_ids_.size();
  limits.sequences = sequences_.size();
  limits.context = kLongestHistory + limits.tokens;
  return limits;
}

StepCheck::Tables StepCheck::compute(Backend& backend) const {
  Rig rig(backend);
  const BeginStep op{make_batch(rig, sequences_, pages_, token_ids_), rig.records("slots", slots_), round_};
  rig.run(op);
  return {rig.read<int32_t>(op.batch.sequences), rig.read<int32_t>(op.batch.token_ids),
          rig.read<int32_t>(op.batch.positions), rig.read<int32_t>(op.batch.cache_rows), rig.read<int32_t>(op.slots)};
}

double StepCheck::run(Backend& backend) const {
  const Tables found = compute(backend);
  compare_exactly("sequences", found.sequences, expected_.sequences);
  compare_exactly("token_ids", found.token_ids, expected_.token_ids);
  compare_exactly("positions", found.positions, expected_.positions);
  compare_exactly("cache_rows", found.cache_rows, expected_.cache_rows);
  compare_exactly("slots", found.slots, expected_.slots);
  return 0;
}

}  // namespace turbo::check
