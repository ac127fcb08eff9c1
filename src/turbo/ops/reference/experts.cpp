#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <vector>

#include "turbo/ops/experts.h"
#include "turbo/ops/reference/kernels.h"

namespace turbo::reference {
namespace {

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

template <class Value>
double dot(const Matrix& matrix, int64_t row, const Value* x) {
  return std::inner_product(x, x + matrix.shape.columns, stored_row(matrix, row), 0.0, std::plus(),
                            std::multiplies<double>());
}

void add_expert(const MixExperts& op, const float* x, int64_t expert, double weight, std::vector<double>& y) {
  const int64_t hidden = op.x.columns, width = op.down->shape.columns;
  std::vector<double> units(width);
  for (int64_t i = 0; i < width; ++i) {
    const int64_t row = expert * expert_stride(2 * width) + 2 * i;
    const double gate = dot(*op.gate_up, row, x);
    units[i] = gate * sigmoid(gate) * dot(*op.gate_up, row + 1, x);
  }
  for (int64_t i = 0; i < hidden; ++i) y[i] += weight * dot(*op.down, expert * expert_stride(hidden) + i, units.data());
}

std::vector<double> mix(const MixExperts& op, int64_t token) {
  const int64_t hidden = op.x.columns, experts = op.scores.columns;
  const float* scores = op.scores.row<float>(token);
  if (!std::all_of(scores, scores + experts, [](float score) { return std::isfinite(score); })) {
    return std::vector<double>(hidden, NAN);
  }
  std::vector<int> ranked(experts);
  std::iota(ranked.begin(), ranked.end(), 0);
  std::stable_sort(ranked.begin(), ranked.end(), [scores](int a, int b) { return scores[a] > scores[b]; });
  const auto mass = [&](int place) { return std::exp(double{scores[ranked[place]]} - scores[ranked[0]]); };
  double total = 0;
  for (int place = 0; place < (op.normalize ? op.chosen : experts); ++place) total += mass(place);

  std::vector<double> y(hidden);
  for (int place = 0; place < op.chosen; ++place) {
    add_expert(op, op.x.row<float>(token), ranked[place], mass(place) / total, y);
  }
  if (op.shared) {
    const double weight = sigmoid(*op.shared_score.row<float>(token));
    for (int64_t i = 0; i < hidden; ++i) y[i] += weight * op.shared.row<float>(token)[i];
  }
  return y;
}

}  // namespace

void run(const MixExperts& op) {
  for (int64_t token = 0; token < op.out.rows; ++token) {
    const std::vector<double> y = mix(op, token);
    float* out = op.out.row<float>(token);
    for (int64_t i = 0; i < op.out.columns; ++i) {
      out[i] = static_cast<float>((op.epilogue == Epilogue::add ? out[i] : 0) + op.output_scale * y[i]);
    }
  }
}

}  // namespace turbo::reference
