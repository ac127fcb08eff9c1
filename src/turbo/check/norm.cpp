#include "turbo/check/norm.h"

#include <algorithm>

#include "turbo/check/compare.h"
#include "turbo/check/random.h"

namespace turbo::check {
namespace {

OpLimits row_limits(int64_t tokens, int64_t columns) {
  OpLimits limits;
  limits.tokens = tokens;
  limits.sequences = 1;
  limits.matrix_columns = columns;
  return limits;
}

}  // namespace

std::string name_of(const NormCase& spec) {
  return concat(spec.tokens, "x", spec.width, spec.picked > 0 ? concat("_picking_", spec.picked) : "");
}

std::vector<NormCase> norm_cases() {
  std::vector<NormCase> cases = {{1, 5120}, {300, 576}, {300, 1024, 130}, {1, 64, 4}};
  for (const int width : {8, 72, 256, 264, 2048, 2056, 4096, 4104, 5120, 8192, 8200, 16384, 20488}) {
    cases.push_back({5, width});
    cases.push_back({7, width, 3});
  }
  return cases;
}

NormCheck::NormCheck(const NormCase& spec) : spec_(spec) {
  constexpr float kSizes[] = {1, 1e6f, 1e-4f, 0, 30};
  Random random(name_of(spec));
  for (int token = 0; token < spec.tokens; ++token) {
    const std::vector<float> row = random.values(spec.width, kSizes[token % std::size(kSizes)]);
    x_.insert(x_.end(), row.begin(), row.end());
  }
  weight_ = random.values(spec.width);
  for (int i = 0; i < spec.picked; ++i) rows_.push_back(random.below(spec.tokens));
  expected_ = compute(*open_reference(limits()));
}

OpLimits NormCheck::limits() const { return row_limits(std::max(spec_.tokens, spec_.picked), spec_.width); }

std::vector<float> NormCheck::compute(Backend& backend) const {
  Rig rig(backend);
  const RmsNorm op{rig.floats("x", DType::f32, spec_.tokens, x_), rows_.empty() ? Tensor{} : rig.records("rows", rows_),
                   rig.floats("weight", DType::f32, 1, weight_), 1e-5f,
                   rig.blank("out", rig.act(), rows_.empty() ? spec_.tokens : spec_.picked, spec_.width)};
  rig.run(op);
  return rig.read_floats(op.out);
}

double NormCheck::run(Backend& backend) const {
  // The sum's roundings add in squares, and a root, a quotient and two products follow.
  const double relative = (std::sqrt(spec_.width) + 8) * kUnitF32;
  const DType act = backend.footprint().activation;
  return compare("out", compute(backend), expected_, spec_.width, [&](int64_t row, int64_t column) {
    const double value = expected_[row * spec_.width + column];
    return relative * std::abs(value) + rounding_error(value, act);
  });
}

std::string name_of(const GatherCase& spec) { return concat(spec.tokens, "x", spec.width, "_to_", spec.count); }

std::vector<GatherCase> gather_cases() { return {{1, 8, 8}, {3, 72, 128}, {65, 576, 576}, {2, 5120, 2056}}; }

GatherCheck::GatherCheck(const GatherCase& spec) : spec_(spec) {
  Random random(name_of(spec));
  x_ = rounded(random.values(spec.tokens * spec.width));
  for (int i = 0; i < spec.count; ++i) columns_.push_back(i % 7 == 3 ? -1 : random.below(spec.width));
  expected_ = compute(*open_reference(limits()));
}

OpLimits GatherCheck::limits() const { return row_limits(spec_.tokens, std::max(spec_.width, spec_.count)); }

std::vector<float> GatherCheck::compute(Backend& backend) const {
  Rig rig(backend);
  const GatherColumns op{rig.floats("x", rig.act(), spec_.tokens, x_),
                         rig.records("columns", columns_).view(DType::i32, 1, spec_.count),
                         rig.blank("out", rig.act(), spec_.tokens, spec_.count)};
  rig.run(op);
  return rig.read_floats(op.out);
}

double GatherCheck::run(Backend& backend) const {
  return compare("out", compute(backend), expected_, spec_.count, [](int64_t, int64_t) { return 0.0; });
}

std::string name_of(const ScaleCase& spec) {
  return concat(spec.rows, "x", spec.columns, spec.from_f32 ? "_f32" : "_act", spec.add ? "_add" : "_store");
}

std::vector<ScaleCase> scale_cases() {
  return {{1, 1, true, false},    {1, 5120, false, true}, {37, 72, false, true},
          {3, 1025, true, false}, {2, 1024, true, true},  {5, 257, false, false}};
}

ScaleCheck::ScaleCheck(const ScaleCase& spec) : spec_(spec) {
  Random random(name_of(spec));
  x_ = rounded(random.values(spec.rows * (spec.columns + 3), 1000));
  before_ = random.values(spec.rows * (spec.columns + 5), 1e5f);
  expected_ = compute(*open_reference(limits()));
}

OpLimits ScaleCheck::limits() const { return row_limits(spec_.rows, 8); }

std::vector<float> ScaleCheck::compute(Backend& backend) const {
  Rig rig(backend);
  const Tensor x = rig.floats("x", spec_.from_f32 ? DType::f32 : rig.act(), spec_.rows, x_);
  const Tensor out = rig.floats("out", DType::f32, spec_.rows, before_);
  rig.run(Scale{x.slice_columns(1, spec_.columns), 128, spec_.add, out.slice_columns(3, spec_.columns)});
  return rig.read_floats(out);
}

// The product is exact, so the sum rounds once, and alike everywhere.
double ScaleCheck::run(Backend& backend) const {
  return compare("out", compute(backend), expected_, spec_.columns + 5, [](int64_t, int64_t) { return 0.0; });
}

}  // namespace turbo::check
