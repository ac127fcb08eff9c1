#pragma once

#include "turbo/check/rig.h"

namespace turbo::check {

// One row of Sample, on the host. It starts greedy, with everything else off.
struct Draw {
  std::vector<float> logits;
  SampleRow row = kGreedyRow;  // of `sequence`, only kPadding counts; `biases` and `mask` set their own
  std::vector<TokenBias> biases{};
  std::vector<uint16_t> counts{};  // empty for zeros
  std::vector<uint32_t> mask{};    // empty for none
  int32_t position = 10;
  std::vector<int32_t> drafts{};  // that it follows
};

struct Outcome {
  TokenLogprob chosen;
  std::vector<TokenLogprob> best;  // by id
  SlotState slot;                  // whose length and next token were -1
  std::vector<uint16_t> counts;
};

OpLimits sample_limits(int64_t rows, int64_t vocabulary);

// Runs one Sample op, whose rows, sequences and slots are each in a different order, and then Accept if no draw has
// drafts. The rows of logits lie `gap` elements apart. In a round of drafting, each draw has that many drafts.
std::vector<Outcome> sample(Backend& backend, const std::vector<Draw>& draws, int token_limit, int gap = 0,
                            int round = kNoRound);

// What the rows of a case vary.
enum class Focus { greedy, temperature, top_k, top_p, min_p, penalties, biases, masks, logprobs, everything, drafts };

struct SampleCase {
  Focus focus = Focus::greedy;
  int vocabulary = 1;
  int token_limit = 1;
  int rows = 1;
  int round = kNoRound;
};

std::string name_of(const SampleCase& spec);
std::vector<SampleCase> sample_cases();

// The tokens must be the reference's own. Rounding decides about one race in a million, and none of these.
class SampleCheck {
 public:
  explicit SampleCheck(const SampleCase& spec);

  OpLimits limits() const { return sample_limits(spec_.rows, spec_.vocabulary); }
  double run(Backend& backend) const;

 private:
  std::vector<Outcome> compute(Backend& backend) const;

  SampleCase spec_;
  std::vector<Draw> draws_;
  std::vector<Outcome> expected_;
};

}  // namespace turbo::check
