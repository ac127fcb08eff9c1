#pragma once

#include "turbo/check/matrix.h"
#include "turbo/check/rig.h"

namespace turbo::check {

enum class Scores {
  spread,
  tied,        // few distinct values, both zeros among them
  crowded,     // every token chooses the same experts
  far_apart,   // beyond what an exponential holds
  not_finite,  // for two tokens in three, whose outputs must be NaN
};

struct ExpertsCase {
  int tokens = 1;
  int experts = 1;
  int chosen = 1;
  int hidden = 8;
  int width = 8;
  MatrixFormat gate_up;
  MatrixFormat down;
  Scores scores = Scores::spread;
  bool normalize = true;
  bool shared = false;
  bool as_term = false;  // scaled and stored over x, as one of several ranks does; otherwise added
};

std::string name_of(const ExpertsCase& spec);
std::vector<ExpertsCase> experts_cases();

class ExpertsCheck {
 public:
  explicit ExpertsCheck(const ExpertsCase& spec) : ExpertsCheck(spec, Random(name_of(spec))) {}

  OpLimits limits() const;
  // With every kernel that could serve the op.
  double run(Backend& backend) const;

 private:
  ExpertsCheck(const ExpertsCase& spec, Random random);
  void solve();
  MixExperts op_on(Rig& rig, const Matrix& gate_up, const Matrix& down) const;
  const float* scores_of(int64_t token) const;
  bool is_finite(int64_t token) const;
  // For each output of a token, what the back end may be off by before its last rounding.
  std::vector<double> errors(int64_t token, const Backend& backend) const;
  void add_expert_errors(int64_t token, int expert, double weight, const Backend& backend,
                         std::vector<double>& errors) const;

  ExpertsCase spec_;
  RandomMatrix gate_up_, down_;
  int64_t stride_;            // of the table
  std::vector<float> table_;  // for each token, the shared expert's term, the scores, and the shared expert's
  std::vector<float> x_, before_, expected_;
};

}  // namespace turbo::check
