#include "turbo/check/accept.h"

#include "turbo/check/compare.h"
#include "turbo/check/random.h"

namespace turbo::check {
namespace {

constexpr int kVocabulary = 4;

}  // namespace

std::string name_of(const AcceptCase& spec) {
  const std::string work = spec.round == kNoRound ? concat(spec.drafts, "_drafts") : concat("round_", spec.round);
  return concat(spec.sequences, "_sequences_", work);
}

std::vector<AcceptCase> accept_cases() {
  return {{1, 0}, {300, 0}, {1, 3}, {90, kMaxDrafts}, {9, 0, 0}, {9, 0, kMaxDrafts - 1}};
}

AcceptCheck::AcceptCheck(const AcceptCase& spec) : round_(spec.round) {
  Random random(name_of(spec));
  const std::vector<int32_t> slots = random.permutation(spec.sequences);
  for (int index = 0; index < spec.sequences; ++index) {
    const int32_t first = token_ids_.size(), drafts = spec.drafts - index % (spec.drafts + 1);
    const int32_t tokens = drafts > 0 ? 1 + drafts : 1 + random.below(3);
    sequences_.push_back({slots[index], first, tokens, random.below(5000), 0, drafts});
    for (int token = 0; token < tokens; ++token) token_ids_.push_back(random.below(kVocabulary));
    for (int token = 0; token < kVocabulary; ++token) {
      counts_.push_back(random.below(4) == 0 ? kCountMask - 1 : kInPrompt);
    }
    for (int draft = 0; draft <= drafts && index % 7 != 5; ++draft) {
      SampleRow& row = rows_.emplace_back(kGreedyRow);
      row.sequence = index % 7 == 3 ? kPadding : index;
      row.presence_penalty = index % 3 != 2;
      row.drafts = draft;
      const bool right = draft < drafts && random.below(4) > 0;
      chosen_.push_back({right ? token_ids_[first + 1 + draft] : random.below(kVocabulary + 2) - 1, -1});
    }
  }
  expected_ = compute(*open_reference(limits()));
}

OpLimits AcceptCheck::limits() const {
  OpLimits limits;
  limits.sequences = rows_.size();
  return limits;
}

AcceptCheck::Tables AcceptCheck::compute(Backend& backend) const {
  Rig rig(backend);
  const int64_t sequences = sequences_.size();
  const Accept op{rig.records("rows", rows_),
                  rig.records("chosen", chosen_),
                  rig.records("sequences", sequences_),
                  rig.records("token_ids", token_ids_),
                  rig.blank("slots", DType::i32, sequences, kRecordColumns<SlotState>),
                  rig.blank("counts", DType::u16, sequences, kVocabulary),
                  rig.blank("next_ids", DType::i32, token_ids_.size(), 1),
                  rig.blank("last_tokens", DType::i32, sequences, 1),
                  round_};
  rig.write(op.counts, counts_);
  rig.run(op);
  return {rig.read<int32_t>(op.chosen), rig.read<int32_t>(op.slots), rig.read<int32_t>(op.next_ids),
          rig.read<int32_t>(op.last_tokens), rig.read<uint16_t>(op.counts)};
}

double AcceptCheck::run(Backend& backend) const {
  const Tables found = compute(backend);
  compare_exactly("chosen", found.chosen, expected_.chosen);
  compare_exactly("slots", found.slots, expected_.slots);
  compare_exactly("next_ids", found.next_ids, expected_.next_ids);
  compare_exactly("last_tokens", found.last_tokens, expected_.last_tokens);
  compare_exactly("counts", found.counts, expected_.counts);
  return 0;
}

}  // namespace turbo::check
