#pragma once

#include "turbo/check/rig.h"

namespace turbo::check {

struct AcceptCase {
  int sequences = 1;  // some of which are padding, or have no row
  int drafts = 0;     // the most that one has
  int round = kNoRound;
};

std::string name_of(const AcceptCase& spec);
std::vector<AcceptCase> accept_cases();

// Its vocabulary is tiny, so that drafts are often right, and often repeat a token.
class AcceptCheck {
 public:
  explicit AcceptCheck(const AcceptCase& spec);

  OpLimits limits() const;
  double run(Backend& backend) const;

 private:
  struct Tables {
    std::vector<int32_t> chosen, slots, next_ids, last_tokens;
    std::vector<uint16_t> counts;
  };

  Tables compute(Backend& backend) const;

  int round_;
  std::vector<SampleRow> rows_;
  std::vector<TokenLogprob> chosen_;
  std::vector<BatchSequence> sequences_;
  std::vector<int32_t> token_ids_;
  std::vector<uint16_t> counts_;
  Tables expected_;
};

}  // namespace turbo::check
