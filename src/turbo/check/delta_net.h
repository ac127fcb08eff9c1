#pragma once

#include "turbo/check/random.h"
#include "turbo/check/rig.h"

namespace turbo::check {

struct DeltaNetCase {
  std::string name;
  DeltaNetShape shape;
  // For each step, the tokens of each sequence: 0 if it sits the step out, or kPadding. Those that lead with one token
  // are decoding. If the shape has room for drafts, so are all in a step that has no more tokens than fit there.
  std::vector<std::vector<int>> steps;
  int block_units = 37;   // and a block has some bytes over
  float value_size = 1;   // the deviation of the values' inputs
  float log_rate = -3;    // about which the heads' lie
  bool repeated = false;  // a sequence is one token, over and over
  // For each step with drafts, how many of each sequence's are right, if it has so many.
  std::vector<int> right{};
};

inline std::string name_of(const DeltaNetCase& spec) { return spec.name; }
std::vector<DeltaNetCase> delta_net_cases();

// Every step's output is compared, so a later one shows the state that an earlier one left. The states lie in shuffled
// blocks of a pool that starts as NaN, between the units of other layers.
class DeltaNetCheck {
 public:
  explicit DeltaNetCheck(const DeltaNetCase& spec);

  OpLimits limits() const;
  double run(Backend& backend) const;
  // The rows of all steps, end to end.
  std::vector<float> compute(Backend& backend, float epsilon = 1e-6f) const;

 private:
  struct Step {
    std::vector<BatchSequence> sequences;
    std::vector<int32_t> states;
    int first_token = 0;  // in inputs_
    int tokens = 0;
  };

  void add_step(const std::vector<int>& counts, std::vector<SlotState>& slots);
  std::vector<float> input_of(int sequence, int position) const;
  double gain(int64_t token, int64_t column) const;
  std::vector<double> magnifications() const;
  void check_untouched(Rig& rig, const Tensor& pool) const;

  DeltaNetCase spec_;
  int state_blocks_;
  size_t drafting_steps_ = 0;
  std::vector<int32_t> blocks_;  // each sequence's in turn, and then some spare ones
  std::vector<Step> steps_;
  std::vector<float> inputs_, convolution_, log_rates_, step_biases_, norm_, expected_;
  std::vector<double> magnifications_;  // [tokens, value_heads]
};

}  // namespace turbo::check
