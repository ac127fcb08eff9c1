// How many drafts are worth their cost.
#pragma once

#include <vector>

#include "turbo/engine/plan/draft_plan.h"

namespace turbo {

// The chance that one sequence's next draft is right if those before it are, judged by its last ten or so.
class Acceptance {
 public:
  // A trained head is mostly right, and only drafting can show whether it is. The lookup is judged for free.
  explicit Acceptance(DraftSource source = DraftSource::none) : prior_(source == DraftSource::mtp ? 0.9 : 0.5) {}

  double chance() const { return (hits_ + prior_) / (tries_ + 1); }

  void record(bool hit) {
    forget(0.1);
    hits_ += hit;
    tries_ += 1;
  }
  // For a token that no draft was tried on. The chance drifts back to the prior, so drafts are tried again in time.
  void rest() { forget(1. / 256); }

 private:
  void forget(double share) {
    hits_ *= 1 - share;
    tries_ *= 1 - share;
  }

  double prior_, hits_ = 0, tries_ = 0;
};

// What one of a step's sequences could draft.
struct Prospect {
  int most = 0;
  double chance = 0;  // of each draft in turn
  int unseen = 0;     // tokens that must be guessed too, because they are still on the device
};

// For each, the number that gives the whole step the most tokens in a given time: none, if that is a plain step.
// `made` says that the drafts are there already, and cost no rounds.
std::vector<int> choose_draft_lengths(const std::vector<Prospect>& prospects, const DraftPlan& plan, bool made);

}  // namespace turbo
