#pragma once

#include <cmath>
#include <functional>
#include <string>
#include <vector>

#include "turbo/core/dtype.h"
#include "turbo/core/error.h"

namespace turbo::check {

struct Mismatch : Error {
  using Error::Error;
};

// The largest relative error of rounding to each type.
inline constexpr double kUnitF32 = 0x1p-24;
inline constexpr double kUnitF16 = 0x1p-11;

// How far apart two results can end up because the reference rounds `value` to fp32, and a back end to `dtype`.
inline double rounding_error(double value, DType dtype) {
  return kUnitF32 * std::abs(value) + (dtype == DType::f16 ? kUnitF16 * std::abs(value) + 0x1p-25  //
                                                           : kUnitF32 * std::abs(value) + 0x1p-126);
}

using Tolerance = std::function<double(int64_t row, int64_t column)>;

// Compares two tables of `columns` columns. Returns the largest share of a tolerance that was used, or throws a
// Mismatch that says where the wrong values lie. A NaN is always wrong.
double compare(const std::string& what, const std::vector<float>& found, const std::vector<float>& expected,
               int64_t columns, const Tolerance& tolerance);

template <class Integer>
void compare_exactly(const std::string& what, const std::vector<Integer>& found, const std::vector<Integer>& expected) {
  require<Mismatch>(found.size() == expected.size(), what, ": expected ", expected.size(), " values, found ",
                    found.size());
  for (size_t i = 0; i < found.size(); ++i) {
    require<Mismatch>(found[i] == expected[i], what, "[", i, "]: expected ", expected[i], ", found ", found[i]);
  }
}

}  // namespace turbo::check
