#include "turbo/check/compare.h"

#include <algorithm>

namespace turbo::check {

double compare(const std::string& what, const std::vector<float>& found, const std::vector<float>& expected,
               int64_t columns, const Tolerance& tolerance) {
  constexpr int kExamples = 6;
  require<Mismatch>(found.size() == expected.size(), what, ": expected ", expected.size(), " values, found ",
                    found.size());
  const int64_t size = found.size();
  int64_t wrong = 0, first_row = size, last_row = 0, first_column = columns, last_column = 0;
  double worst = 0;
  std::string examples;
  for (int64_t i = 0; i < size; ++i) {
    if (found[i] == expected[i]) continue;
    const int64_t row = i / columns, column = i % columns;
    const double error = std::abs(double{found[i]} - expected[i]), allowed = tolerance(row, column);
    if (error <= allowed) {
      worst = std::max(worst, error / allowed);
      continue;
    }
    first_row = std::min(first_row, row);
    last_row = row;
    first_column = std::min(first_column, column);
    last_column = std::max(last_column, column);
    if (++wrong > kExamples) continue;
    examples +=
        concat("\n  [", row, ", ", column, "]: expected ", expected[i], " within ", allowed, ", found ", found[i]);
  }
  require<Mismatch>(wrong == 0, what, ": ", wrong, " of ", size, " values are wrong, in rows ", first_row, " to ",
                    last_row, " and columns ", first_column, " to ", last_column, examples);
  return worst;
}

}  // namespace turbo::check
