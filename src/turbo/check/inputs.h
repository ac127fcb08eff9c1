// InputRounding, stated plainly. The reference rounds nothing, so a check gives it what a back end will round to.
#pragma once

#include <vector>

#include "turbo/ops/matrix.h"

namespace turbo::check {

// For integers, `x` is whole groups.
std::vector<float> rounded_inputs(std::vector<float> x, InputRounding rounding);

// The most that rounding moves each.
std::vector<double> input_errors(const std::vector<float>& x, InputRounding rounding);

}  // namespace turbo::check
