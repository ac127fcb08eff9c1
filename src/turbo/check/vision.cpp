#include "turbo/check/vision.h"

#include <algorithm>

#include "turbo/check/compare.h"
#include "turbo/check/random.h"

namespace turbo::check {
namespace {

constexpr float kFactor = 128;

std::string name_of(const PatchGrid& grid, int first_row, int rows) {
  return concat(grid.width, "x", grid.height, "_merge", grid.merge, grid.by_columns ? "_by_columns" : "",
                grid.class_token ? "_class" : "", "_", rows, "_rows_from_", first_row);
}

// Of a norm: the sum's roundings add in squares, and a root, a quotient and a few products follow.
double norm_error(int width) { return (std::sqrt(width) + 8) * kUnitF32; }

Tensor row_if(Rig& rig, bool wanted, const char* name, const std::vector<float>& values) {
  return wanted ? rig.floats(name, DType::f32, 1, values) : Tensor{};
}

}  // namespace

std::string name_of(const PatchesCase& spec) {
  return concat(name_of(spec.grid, spec.first_row, spec.rows), "_patch", spec.patch, "_side", spec.side, "_",
                spec.hidden);
}

std::vector<PatchesCase> patches_cases() {
  return {{{1, 1, 1}, 0, 1, 1, 1, 8},
          {{1, 5, 1}, 0, 5, 3, 4, 8},
          {{4, 4, 2, false, true}, 0, 51, 14, 4, 1024},
          {{4, 6, 2, true, true}, 20, 31, 14, 5, 520},
          {{8, 8, 4}, 60, 68, 16, 8, 72},
          {{6, 22, 2}, 3, 129, 16, 8, 1152},
          {{2, 4100, 2}, 8190, 10, 2, 48, 8},
          {{2, 2, 1}, 0, 4, kMaxPatchSide, 3, 512}};
}

PatchesCheck::PatchesCheck(const PatchesCase& spec) : spec_(spec) {
  Random random(name_of(spec));
  const int tiles = ceil_div(spec.first_row + spec.rows, spec.grid.tile_rows());
  pixels_.resize(tiles * spec.grid.patches() * spec.patch * spec.patch * kColours);
  for (uint8_t& value : pixels_) value = random.below(256);
  positions_ = random.values(spec.side * spec.side * spec.hidden);
  class_token_ = random.values(spec.hidden);
  expected_ = compute(*open_reference(limits()));
}

PatchesCheck::Result PatchesCheck::compute(Backend& backend) const {
  Rig rig(backend);
  const auto& [grid, first_row, rows, patch, side, hidden] = spec_;
  const int line = grid.width * patch * kColours;
  const CutPatches op{rig.blank("pixels", DType::u8, pixels_.size() / line, line),
                      grid,
                      patch,
                      first_row,
                      {0.017f, 0.0078f, 0.012f},
                      {-2.1f, -1, -1.7f},
                      rig.floats("positions", DType::f32, side * side, positions_),
                      side,
                      row_if(rig, grid.class_token, "class_token", class_token_),
                      rig.blank("patches", rig.act(), rows, round_up(kColours * patch * patch, 8)),
                      rig.blank("residual", DType::f32, rows, hidden)};
  rig.write(op.pixels, pixels_);
  rig.run(op);
  return {rig.read_floats(op.patches), rig.read_floats(op.residual)};
}

// A pixel's product is below 5, and rounds once. A position is below 2, and its two mixes round three times each.
double PatchesCheck::run(Backend& backend) const {
  const Result found = compute(backend);
  const int64_t columns = found.patches.size() / spec_.rows;
  const DType act = backend.footprint().activation;
  const double of_patches = compare("patches", found.patches, expected_.patches, columns, [&](int64_t row, int64_t i) {
    return 5 * kUnitF32 + rounding_error(expected_.patches[row * columns + i], act);
  });
  return std::max(of_patches, compare("residual", found.residual, expected_.residual, spec_.hidden,
                                      [](int64_t, int64_t) { return 2 * 7 * kUnitF32; }));
}

std::string name_of(const AddAndNormCase& spec) {
  return concat(spec.rows, "x", spec.width, spec.bias ? "_layer_norm" : "_rms_norm", spec.gains ? "_gains" : "");
}

std::vector<AddAndNormCase> add_and_norm_cases() {
  std::vector<AddAndNormCase> cases = {{1, 1024, true, true}, {70, 768, true, false}, {33, 3200, false, false}};
  for (const int width : {8, 72, 504, 512, 520, 1152, 4096, 4104, 12800}) {
    cases.push_back({5, width, true, width % 16 == 0});
    cases.push_back({5, width, false, width % 16 != 0});
  }
  return cases;
}

AddAndNormCheck::AddAndNormCheck(const AddAndNormCase& spec) : spec_(spec) {
  constexpr float kSizes[] = {1, 1e6f, 1e-4f, 0, 30};
  Random random(name_of(spec));
  for (int row = 0; row < spec.rows; ++row) {
    const float size = kSizes[row % std::size(kSizes)];
    for (const float value : random.values(spec.width, size)) residual_.push_back(value + size);
    for (const float value : rounded(random.values(spec.width, size / kFactor))) x_.push_back(value);
  }
  gains_ = rounded(random.values(spec.width));
  weight_ = random.values(spec.width);
  bias_ = random.values(spec.width, spec.bias ? 1 : 0);
  expected_ = compute(*open_reference(limits()));
}

AddAndNormCheck::Result AddAndNormCheck::compute(Backend& backend) const {
  Rig rig(backend);
  const AddAndNorm op{rig.floats("residual", DType::f32, spec_.rows, residual_),
                      rig.floats("x", rig.act(), spec_.rows, x_),
                      kFactor,
                      row_if(rig, spec_.gains, "gains", gains_),
                      rig.floats("weight", DType::f32, 1, weight_),
                      row_if(rig, spec_.bias, "bias", bias_),
                      1e-6f};
  rig.run(op);
  return {rig.read_floats(op.residual), rig.read_floats(op.x)};
}

double AddAndNormCheck::run(Backend& backend) const {
  const Result found = compute(backend);
  // A product of two fp16 values is exact, so the sum rounds once, and alike everywhere.
  compare("residual", found.residual, expected_.residual, spec_.width, [](int64_t, int64_t) { return 0.0; });
  const DType act = backend.footprint().activation;
  return compare("x", found.x, expected_.x, spec_.width, [&](int64_t row, int64_t i) {
    const double value = expected_.x[row * spec_.width + i];
    // The mean is about as large as the deviation, so its error is scaled by the weight alone.
    return norm_error(spec_.width) * (std::abs(value - bias_[i]) + std::abs(weight_[i])) + rounding_error(value, act);
  });
}

std::string name_of(const PatchRopeCase& spec) {
  return concat(name_of(spec.grid, spec.first_row, spec.rows), "_", spec.heads, "x", spec.head_dim,
                spec.norm ? "_norm" : "", spec.turn ? "_turn" : "");
}

std::vector<PatchRopeCase> patch_rope_cases() {
  return {{{1, 1, 1}, 0, 1, 1, 8},
          {{6, 10, 2}, 7, 53, 16, 72},
          {{4, 6, 2, true}, 0, 48, 16, 64},
          {{200, 3000, 2}, 599990, 10, 3, kMaxPatchHeadDim},
          {{4, 4, 2, false, true}, 0, 34, 25, 128, true, false},
          {{2, 2, 1}, 1, 3, 1, 8, true, false},
          {{4, 4, 2}, 2, 17, 13, 80, true, true}};
}

PatchRopeCheck::PatchRopeCheck(const PatchRopeCase& spec) : spec_(spec) {
  Random random(name_of(spec));
  for (int part = 0; part < 3 * spec.rows; ++part) {
    // The squares of some pass fp16.
    for (const float value : rounded(random.values(width(), part % 2 ? 1000 : 1))) qkv_.push_back(value);
  }
  q_norm_ = random.values(width());
  k_norm_ = random.values(width());
  expected_ = compute(*open_reference(limits()));
}

std::vector<float> PatchRopeCheck::compute(Backend& backend) const {
  Rig rig(backend);
  std::vector<float> frequencies(spec_.head_dim / 4);
  for (size_t i = 0; i < frequencies.size(); ++i) frequencies[i] = std::pow(1e-4, 1.0 * i / frequencies.size());
  const Tensor qkv = rig.floats("qkv", rig.act(), spec_.rows, qkv_);
  rig.run(PatchRope{qkv.slice_columns(0, width()), qkv.slice_columns(width(), width()), spec_.heads,
                    row_if(rig, spec_.norm, "q_norm", q_norm_), row_if(rig, spec_.norm, "k_norm", k_norm_), 1e-6f,
                    row_if(rig, spec_.turn, "frequencies", frequencies), spec_.grid, spec_.first_row});
  return rig.read_floats(qkv);
}

// A turn keeps the length of a pair, and errs in proportion to it.
double PatchRopeCheck::run(Backend& backend) const {
  const DType act = backend.footprint().activation;
  const int pairs = spec_.head_dim / 2;
  return compare("qkv", compute(backend), expected_, 3 * width(), [&](int64_t row, int64_t column) {
    if (column >= 2 * width()) return 0.0;
    const float* value = &expected_[row * 3 * width() + column];
    const double length = std::hypot(*value, value[column % spec_.head_dim < pairs ? pairs : -pairs]);
    return norm_error(spec_.norm ? width() : 0) * length + rounding_error(*value, act);
  });
}

}  // namespace turbo::check
