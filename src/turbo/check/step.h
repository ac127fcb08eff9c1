#pragma once

#include "turbo/check/rig.h"

namespace turbo::check {

// Puts the tables on the device, with room for what BeginStep writes. Leading sequences that have one token
// besides their drafts are decoding.
Batch make_batch(Rig& rig, const std::vector<BatchSequence>& sequences, const std::vector<int32_t>& pages,
                 const std::vector<int32_t>& token_ids);

struct StepCase {
  int decoding = 0;         // some of which are padding, and most of the rest go on from their slots
  std::vector<int> chunks;  // the token counts of the others
  int drafts = 0;           // the most that a decoding one has; if any, padding tokens end the batch
  int round = kNoRound;
};

std::string name_of(const StepCase& spec);
std::vector<StepCase> step_cases();

class StepCheck {
 public:
  explicit StepCheck(const StepCase& spec);

  OpLimits limits() const;
  double run(Backend& backend) const;

 private:
  struct Tables {
    std::vector<int32_t> sequences, token_ids, positions, cache_rows, slots;
  };

  Tables compute(Backend& backend) const;

  int round_;
  std::vector<BatchSequence> sequences_;
  std::vector<int32_t> pages_, token_ids_;
  std::vector<SlotState> slots_;
  Tables expected_;
};

}  // namespace turbo::check
