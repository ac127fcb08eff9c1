#include "turbo/check/patch_attention.h"

#include <algorithm>

#include "turbo/check/attention.h"
#include "turbo/check/compare.h"

namespace turbo::check {
namespace {

// The table has `margin` more columns and one more row.
Tensor amid_nan(Rig& rig, const char* name, const std::vector<float>& values, int64_t width, int64_t margin) {
  const int64_t rows = values.size() / width;
  std::vector<float> table((rows + 1) * (width + margin), NAN);
  for (int64_t row = 0; row < rows; ++row) std::copy_n(&values[row * width], width, &table[row * (width + margin)]);
  return rig.floats(name, rig.act(), rows + 1, table).first_rows(rows).slice_columns(0, width);
}

}  // namespace

std::string name_of(const PatchAttentionCase& spec) {
  return concat(spec.tiles, "x", spec.queries, "x", spec.keys, "_", spec.heads, "h_d", spec.head_dim,
                spec.sharpness > 1 ? "_sharp" : "");
}

std::vector<PatchAttentionCase> patch_attention_cases() {
  std::vector<PatchAttentionCase> cases;
  for (const int head_dim : {64, 72, 128}) {
    cases.insert(cases.end(), {{1, 1, 1, 1, head_dim},
                               {3, 17, 17, 2, head_dim},
                               {2, 128, 128, 1, head_dim},
                               {1, 257, 65, 2, head_dim},
                               {2, 9, 1025, 1, head_dim},
                               {1, 40, 300, 2, head_dim, 12}});
  }
  for (const int head_dim : {8, 40, 80, 96, 104}) cases.push_back({2, 33, 70, 3, head_dim});
  cases.push_back({35, 3, 5, 8, 16});  // more tiles of rows than a card has multiprocessors
  return cases;
}

PatchAttentionCheck::PatchAttentionCheck(const PatchAttentionCase& spec) : spec_(spec) {
  Random random(name_of(spec));
  const int64_t width = spec.heads * spec.head_dim;
  queries_ = rounded(random.values(spec.tiles * spec.queries * width));
  keys_ = rounded(random.values(spec.tiles * spec.keys * width));
  values_ = rounded(random.values(keys_.size()));
  expected_ = compute(*open_reference(limits()));
}

OpLimits PatchAttentionCheck::limits() const {
  OpLimits limits;
  limits.tokens = spec_.tiles * spec_.queries;
  return limits;
}

std::vector<float> PatchAttentionCheck::compute(Backend& backend) const {
  Rig rig(backend);
  const int64_t width = spec_.heads * spec_.head_dim;
  const PatchAttention op{amid_nan(rig, "queries", queries_, width, 8),
                          amid_nan(rig, "keys", keys_, width, 16),
                          amid_nan(rig, "values", values_, width, 24),
                          spec_.tiles,
                          spec_.heads,
                          spec_.sharpness / std::sqrt(static_cast<float>(spec_.head_dim)),
                          rig.blank("out", rig.act(), spec_.tiles * spec_.queries, width)};
  rig.run(op);
  return rig.read_floats(op.out);
}

// As for Attention, but only the weights are rounded to fp16.
double PatchAttentionCheck::run(Backend& backend) const {
  const std::vector<double> sizes = head_sizes(expected_, spec_.head_dim);
  return compare("out, a row for each query and head", compute(backend), expected_, spec_.head_dim,
                 [&](int64_t head, int64_t i) {
                   return 6 * kUnitF16 * sizes[head] +
                          rounding_error(expected_[head * spec_.head_dim + i], backend.footprint().activation);
                 });
}

}  // namespace turbo::check
