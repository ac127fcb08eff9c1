#include "turbo/check/experts.h"

#include <algorithm>
#include <numeric>

#include "turbo/check/compare.h"
#include "turbo/check/inputs.h"
#include "turbo/check/linear.h"
#include "turbo/ops/experts.h"

namespace turbo::check {
namespace {

constexpr float kHiddenScale = 0x1p-7f, kTermScale = 0x1p-3f;

MatrixCase stack_of(const ExpertsCase& spec, int64_t rows, int64_t columns, const MatrixFormat& format) {
  return {{spec.experts * expert_stride(rows), columns, format}};
}

float draw_score(const ExpertsCase& spec, int token, int expert, Random& random) {
  constexpr float kTies[] = {-1, -0.f, 0, 0.5f}, kStrays[] = {NAN, -NAN, INFINITY, -INFINITY};
  const float score = random.between(-2, 2);
  switch (spec.scores) {
    case Scores::spread: break;
    case Scores::tied: return kTies[random.below(4)];
    case Scores::crowded: return expert >= spec.experts - spec.chosen ? score + 4 : score;
    case Scores::far_apart: return score + (token % 2 ? 300 : -300) * (expert % 3);
    case Scores::not_finite:
      if (token % 3 == 0 && expert == token % spec.experts) return kStrays[token / 3 % 4];
      if (token % 3 == 1) return NAN;
  }
  return score;
}

// A row's product, and its error as in LinearCheck.
struct Estimate {
  double value;
  double error;
};

// `inputs` have errors that are independent of one another, so those add in squares.
Estimate product(const RandomMatrix& matrix, int64_t row, const std::vector<Estimate>& inputs, DType act) {
  const float* weights = &matrix.weights()[row * inputs.size()];
  double sum = 0, squares = 0, input_squares = 0;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const double term = weights[i] * inputs[i].value, error = weights[i] * inputs[i].error;
    sum += term;
    squares += term * term;
    input_squares += error * error;
  }
  const double relative = 4 * matrix.weight_error(act) + (inputs.size() + 32) * 2 * kUnitF32;
  return {sum, relative * std::sqrt(squares) + std::sqrt(input_squares) + 2 * kUnitF32 * std::abs(sum)};
}

}  // namespace

std::string name_of(const ExpertsCase& spec) {
  constexpr const char* kScores[] = {"", "_tied", "_crowded", "_far_apart", "_not_finite"};
  return concat("t", spec.tokens, "_", spec.chosen, "of", spec.experts, "_",
                name_of(MatrixCase{{2 * spec.width, spec.hidden, spec.gate_up}}), "_",
                name_of(MatrixCase{{spec.hidden, spec.width, spec.down}}), kScores[static_cast<int>(spec.scores)],
                spec.normalize ? "_normalized" : "", spec.shared ? "_shared" : "", spec.as_term ? "_term" : "");
}

std::vector<ExpertsCase> experts_cases() {
  const MatrixFormat f16{DType::f16}, bf16{DType::bf16}, int8{DType::f16, 8, 32, false};
  const MatrixFormat fp8{DType::f32, 8, 128, false, true};
  const auto int4 = [](int group) { return MatrixFormat{DType::f16, 4, group, group != 64}; };
  std::vector<ExpertsCase> cases;
  // Each format in both products, with rows that end within a block and columns that end within a record.
  for (const MatrixFormat& format : {bf16, int8, fp8, int4(32), int4(64), int4(128)}) {
    const int unit = std::max(format.group, 8);
    cases.push_back({1, 4, 2, 256 + unit, 128 + unit, format, format});
    cases.push_back({35, 3, 2, 128 + unit, unit, format, format, Scores::spread, false, true, true});
  }
  cases.push_back({2, 3, 2, 1024, 32, int4(128), int4(32), Scores::spread, true, true});  // all warps have strips
  cases.push_back({3, 3, 2, 64, 40, int4(64), {DType::f32}});
  // Experts whose tokens fill tiles exactly, or begin another.
  for (const int tokens : {8, 9, 32, 33, 64, 65, 145}) {
    cases.push_back({tokens, 5, 2, 40, 24, f16, f16, Scores::crowded, true, tokens % 2 == 0, tokens % 3 == 0});
  }
  for (const Scores scores : {Scores::tied, Scores::far_apart, Scores::not_finite}) {
    cases.push_back({5, 7, 3, 16, 8, f16, f16, scores, true, true, true});
    cases.push_back({23, 7, 3, 16, 8, f16, f16, scores, false});
  }
  cases.push_back({1, 1, 1, 8, 8, f16, f16});
  cases.push_back({4, 11, 11, 8, 8, f16, f16});
  cases.push_back({3, 257, 10, 8, 8, f16, f16, Scores::spread, false});  // more experts than a block has threads
  cases.push_back({kCudaExpertTokens + 3, 2, 1, 8, 8, f16, f16, Scores::spread, false, true, true});
  return cases;
}

ExpertsCheck::ExpertsCheck(const ExpertsCase& spec, Random random)
    : spec_(spec),
      gate_up_(stack_of(spec, 2 * spec.width, spec.hidden, spec.gate_up), random),
      down_(stack_of(spec, spec.hidden, spec.width, spec.down), random),
      stride_(round_up(spec.hidden + spec.experts + 1, 4)),
      table_(random.values(spec.tokens * stride_)),
      x_(rounded(random.values(spec.tokens * spec.hidden))),
      before_(random.values(x_.size())) {
  for (int token = 0; token < spec.tokens; ++token) {
    for (int expert = 0; expert < spec.experts; ++expert) {
      table_[token * stride_ + spec.hidden + expert] = draw_score(spec, token, expert, random);
    }
    // Such scores come from such an input, which then shares tiles with those of other tokens.
    if (spec.scores == Scores::not_finite && token % 3 == 1) std::fill_n(&x_[token * spec.hidden], spec.hidden, NAN);
  }
  solve();
}

void ExpertsCheck::solve() {
  const auto reference = open_reference(limits());
  Rig rig(*reference);
  const Matrix gate_up = gate_up_.load(*reference), down = down_.load(*reference);
  const MixExperts op = op_on(rig, gate_up, down);
  rig.run(op);
  expected_ = rig.read_floats(op.out);
}

OpLimits ExpertsCheck::limits() const {
  OpLimits limits;
  limits.tokens = spec_.tokens;
  limits.sequences = 1;
  limits.chosen_experts = spec_.chosen;
  limits.expert_inputs = spec_.hidden;
  limits.expert_width = spec_.width;
  return limits;
}

MixExperts ExpertsCheck::op_on(Rig& rig, const Matrix& gate_up, const Matrix& down) const {
  const Tensor table = rig.floats("table", DType::f32, spec_.tokens, table_);
  MixExperts op;
  op.x = rig.floats("x", rig.act(), spec_.tokens, x_);
  op.scores = table.slice_columns(spec_.hidden, spec_.experts);
  op.chosen = spec_.chosen;
  op.normalize = spec_.normalize;
  op.gate_up = &gate_up;
  op.down = &down;
  if (spec_.shared) {
    op.shared = table.slice_columns(0, spec_.hidden);
    op.shared_score = table.slice_columns(spec_.hidden + spec_.experts, 1);
  }
  op.epilogue = spec_.as_term ? Epilogue::store : Epilogue::add;
  op.hidden_scale = kHiddenScale;
  op.output_scale = spec_.as_term ? kTermScale : 1;
  op.out = spec_.as_term ? op.x : rig.floats("out", DType::f32, spec_.tokens, before_);
  return op;
}

const float* ExpertsCheck::scores_of(int64_t token) const { return &table_[token * stride_ + spec_.hidden]; }

bool ExpertsCheck::is_finite(int64_t token) const {
  return std::all_of(scores_of(token), scores_of(token) + spec_.experts, [](float x) { return std::isfinite(x); });
}

void ExpertsCheck::add_expert_errors(int64_t token, int expert, double weight, const Backend& backend,
                                     std::vector<double>& errors) const {
  const DType act = backend.footprint().activation;
  std::vector<Estimate> x, units;
  std::vector<float> unit_values;
  for (int i = 0; i < spec_.hidden; ++i) x.push_back({x_[token * spec_.hidden + i], 0});
  for (int i = 0; i < spec_.width; ++i) {
    const int64_t row = expert * expert_stride(2 * spec_.width) + 2 * i;
    const Estimate gate = product(gate_up_, row, x, act), up = product(gate_up_, row + 1, x, act);
    const double unit = gate.value / (1 + std::exp(-gate.value)) * up.value;
    // As with weights, 4 of a rounding's bounds is some 10 deviations.
    const double rounding = 4 * rounding_error(unit * kHiddenScale, act) / kHiddenScale;
    units.push_back({unit, swiglu_error(gate.value, gate.error, up.value, up.error) + rounding});
    unit_values.push_back(static_cast<float>(unit));
  }
  const std::vector<double> roundings = input_errors(unit_values, backend.input_rounding(spec_.down));
  for (int i = 0; i < spec_.width; ++i) units[i].error += 4 * roundings[i];
  // An exponential of a rounded difference, over a sum of them; then the sum of the terms.
  const double mixing = (32 + spec_.experts + spec_.chosen) * kUnitF32;
  for (int i = 0; i < spec_.hidden; ++i) {
    const Estimate term = product(down_, expert * expert_stride(spec_.hidden) + i, units, act);
    errors[i] += weight * (term.error + mixing * std::abs(term.value));
  }
}

std::vector<double> ExpertsCheck::errors(int64_t token, const Backend& backend) const {
  const float* scores = scores_of(token);
  std::vector<int> ranked(spec_.experts);
  std::iota(ranked.begin(), ranked.end(), 0);
  std::stable_sort(ranked.begin(), ranked.end(), [scores](int a, int b) { return scores[a] > scores[b]; });
  const auto mass = [&](int place) { return std::exp(double{scores[ranked[place]]} - scores[ranked[0]]); };
  double total = 0;
  for (int place = 0; place < (spec_.normalize ? spec_.chosen : spec_.experts); ++place) total += mass(place);

  std::vector<double> errors(spec_.hidden);
  for (int place = 0; place < spec_.chosen; ++place) {
    add_expert_errors(token, ranked[place], mass(place) / total, backend, errors);
  }
  for (int i = 0; i < spec_.hidden; ++i) {
    if (spec_.shared) errors[i] += 16 * kUnitF32 * std::abs(table_[token * stride_ + i]);
    if (spec_.as_term) errors[i] *= kTermScale;
  }
  return errors;
}

double ExpertsCheck::run(Backend& backend) const {
  Rig rig(backend);
  const Matrix gate_up = gate_up_.load(backend), down = down_.load(backend);
  const MixExperts op = op_on(rig, gate_up, down);
  const int64_t hidden = spec_.hidden;
  ExpertsCheck alike = *this;  // with its inputs as the back end rounds them
  if (const InputRounding rounding = backend.input_rounding(spec_.gate_up); rounding != InputRounding::none) {
    alike.x_ = rounded_inputs(x_, rounding);
    alike.solve();
  }
  std::vector<std::vector<double>> allowed(spec_.tokens);
  for (int token = 0; token < spec_.tokens; ++token) {
    if (is_finite(token)) allowed[token] = alike.errors(token, backend);
  }
  const std::vector<uint8_t> before = rig.read<uint8_t>(op.out);
  return rig.run_every_variant(op, [&] {
    std::vector<float> found = rig.read_floats(op.out), expected = alike.expected_;
    rig.write(op.out, before);
    for (size_t i = 0; i < found.size(); ++i) {
      if (!allowed[i / hidden].empty()) continue;
      require<Mismatch>(std::isnan(found[i]), "out: token ", i / hidden,
                        " has a score that is not finite, so expected NaN, found ", found[i]);
      found[i] = expected[i] = 0;
    }
    return compare("out", found, expected, hidden, [&](int64_t token, int64_t column) {
      return allowed[token][column] + rounding_error(expected[token * hidden + column], op.out.dtype);
    });
  });
}

}  // namespace turbo::check
