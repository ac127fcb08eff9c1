#include "turbo/weights/quantize.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

#include "turbo/core/error.h"

namespace turbo {
namespace {

// Quantises one row, and returns the values that the result stands for.
std::vector<float> round_trip(const std::vector<float>& values, MatrixFormat format, const Tensor& emphasis = {}) {
  const auto columns = static_cast<int64_t>(values.size());
  const int64_t groups = columns / format.group;
  std::vector<uint8_t> weight(columns * format.bits / 8), zeros(groups, 1 << (format.bits - 1));
  std::vector<uint16_t> scales(groups);
  HostMatrix target;
  target.shape = {1, columns, format};
  target.weight = Tensor::host(weight.data(), DType::u8, 1, weight.size());
  target.scales = Tensor::host(scales.data(), DType::f16, 1, groups);
  if (format.zeros) target.zeros = Tensor::host(zeros.data(), DType::u8, 1, groups);
  quantize(Tensor::host(values.data(), DType::f32, 1, columns), target, emphasis);

  std::vector<float> meant(columns);
  for (int64_t c = 0; c < columns; ++c) {
    const int integer = format.bits == 8 ? weight[c] : weight[c / 2] >> c % 2 * 4 & 15;
    meant[c] = static_cast<float>(integer - zeros[c / format.group]) * f16_to_f32(scales[c / format.group]);
  }
  return meant;
}

std::vector<float> gaussian(int count, float mean) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal(mean, 0.05f);
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  return values;
}

constexpr MatrixFormat kInt8{DType::f16, 8, 32, false}, kInt4{DType::f16, 4, 32, true};
constexpr MatrixFormat kCentredInt4{DType::f16, 4, 32, false};

TEST(Quantize, EightBitsAreWithinHalfAStep) {
  for (int group : {32, 64, 128}) {
    const std::vector<float> values = gaussian(4096, 0), meant = round_trip(values, {DType::f16, 8, group, false});
    for (int c = 0; c < 4096; ++c) {
      const auto first = values.begin() + c / group * group;
      const auto [low, high] = std::minmax_element(first, first + group);
      const float step = std::max(-*low, *high) / 127 * (1 + 0x1p-10f);  // after rounding to fp16
      ASSERT_LE(std::abs(meant[c] - values[c]), step / 2) << c;
    }
  }
}

TEST(Quantize, TheSearchBeatsTheGridThatSpansEachGroup) {
  for (float mean : {0.0f, 0.03f, -0.2f}) {
    const std::vector<float> values = gaussian(8192, mean), meant = round_trip(values, kInt4);
    double searched = 0, spanning = 0;
    for (int c = 0; c < 8192; ++c) {
      const auto first = values.begin() + c / 32 * 32;
      const float low = std::min(0.0f, *std::min_element(first, first + 32));
      const float step = (std::max(0.0f, *std::max_element(first, first + 32)) - low) / 15;
      const float zero = std::round(-low / step);
      spanning += std::pow((std::clamp(std::round(values[c] / step) + zero, 0.0f, 15.0f) - zero) * step - values[c], 2);
      searched += std::pow(meant[c] - values[c], 2);
    }
    EXPECT_LT(searched, spanning) << mean;
  }
}

TEST(Quantize, ValuesOnAGridSurviveExactly) {
  std::vector<float> values(32);
  for (int c = 0; c < 32; ++c) values[c] = static_cast<float>(c % 16 - 5) * 0.125f;
  EXPECT_EQ(round_trip(values, kInt4), values);
}

TEST(Quantize, WithoutZerosEitherSideMayHaveEightSteps) {
  for (const float step : {0.125f, -0.125f}) {
    std::vector<float> values(32);
    for (int c = 0; c < 32; ++c) values[c] = static_cast<float>(c % 16 - 8) * step;
    EXPECT_EQ(round_trip(values, kCentredInt4), values);
  }
}

TEST(Quantize, ColumnsWithEmphasisComeCloser) {
  const std::vector<float> values = gaussian(8192, 0);
  std::vector<float> emphasis(values.size(), 1);
  for (size_t c = 40; c < values.size(); c += 41) emphasis[c] = 100;
  const auto error = [&](const std::vector<float>& meant) {
    double sum = 0;
    for (size_t c = 40; c < values.size(); c += 41) sum += std::pow(meant[c] - values[c], 2);
    return sum;
  };
  EXPECT_LT(error(round_trip(values, kCentredInt4, Tensor::host(emphasis.data(), DType::f32, 1, values.size()))),
            error(round_trip(values, kCentredInt4)) / 2);
}

TEST(Quantize, GroupsOfZerosOrOfNearlyZerosBecomeZeros) {
  for (float value : {0.0f, 1e-44f, -1e-25f}) {
    for (MatrixFormat format : {kInt8, kInt4, kCentredInt4}) {
      EXPECT_EQ(round_trip(std::vector<float>(32, value), format), std::vector<float>(32, 0));
    }
  }
}

TEST(Quantize, RefusesWeightsWhoseScaleWouldOverflow) {
  for (float large : {1e8f, 3e38f}) {
    std::vector<float> values(32, -large);
    values[3] = large;
    for (MatrixFormat format : {kInt8, kInt4, kCentredInt4}) EXPECT_THROW(round_trip(values, format), ModelError);
  }
}

TEST(Quantize, RefusesAGroupThatDoesNotDivideTheRow) { EXPECT_THROW(round_trip(gaussian(40, 0), kInt8), Error); }

}  // namespace
}  // namespace turbo
