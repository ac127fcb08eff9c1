#include "turbo/check/inputs.h"

#include <algorithm>
#include <cmath>

#include "turbo/check/rig.h"

namespace turbo::check {
namespace {

float largest_integer(InputRounding rounding) { return rounding == InputRounding::int8 ? 127 : 32767; }

float peak_of_group(const std::vector<float>& x, size_t index) {
  const float* group = &x[index / kInputGroup * kInputGroup];
  return std::abs(
      *std::max_element(group, group + kInputGroup, [](float a, float b) { return std::abs(a) < std::abs(b); }));
}

}  // namespace

std::vector<float> rounded_inputs(std::vector<float> x, InputRounding rounding) {
  if (rounding == InputRounding::none) return x;
  if (rounding == InputRounding::bf16) return rounded(std::move(x), DType::bf16);
  const float largest = largest_integer(rounding);
  for (size_t first = 0; first < x.size(); first += kInputGroup) {
    const float peak = peak_of_group(x, first);
    for (size_t i = first; i < first + kInputGroup && peak != 0; ++i) {
      x[i] = std::nearbyint(x[i] * (largest / peak)) * (peak / largest);
    }
  }
  return x;
}

std::vector<double> input_errors(const std::vector<float>& x, InputRounding rounding) {
  std::vector<double> errors(x.size());
  for (size_t i = 0; i < x.size() && rounding != InputRounding::none; ++i) {
    errors[i] =
        rounding == InputRounding::bf16 ? 0x1p-8 * std::abs(x[i]) : peak_of_group(x, i) / largest_integer(rounding) / 2;
  }
  return errors;
}

}  // namespace turbo::check
