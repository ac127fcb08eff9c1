#include "turbo/core/dtype.h"

#include <cmath>
#include <cstring>
#include <limits>

#include "support/throws.h"

namespace turbo::test {
namespace {

struct Format {
  const char* name;
  int fraction_bits;
  int exponent_bias;
  float (*to_f32)(uint16_t);
  uint16_t (*from_f32)(float);

  uint16_t infinity() const { return (2 * exponent_bias + 1) << fraction_bits; }

  // By IEEE 754's definition. For infinity's bits it gives the power of two that would come next.
  double value(uint16_t magnitude) const {
    const int exponent = magnitude >> fraction_bits, fraction = magnitude & ((1 << fraction_bits) - 1);
    return std::ldexp(fraction + (exponent > 0 ? 1 << fraction_bits : 0),
                      std::max(exponent, 1) - exponent_bias - fraction_bits);
  }

  friend void PrintTo(const Format& format, std::ostream* out) { *out << format.name; }
};

constexpr uint16_t kSign = 0x8000;

using HalfFloats = testing::TestWithParam<Format>;

TEST_P(HalfFloats, EveryValueWidensExactlyAndNarrowsBack) {
  const Format& format = GetParam();
  for (uint16_t bits = 0; bits <= format.infinity(); ++bits) {
    const double expected = bits == format.infinity() ? INFINITY : format.value(bits);
    ASSERT_EQ(format.to_f32(bits), expected);
    ASSERT_EQ(format.to_f32(bits | kSign), -expected);
    ASSERT_EQ(format.from_f32(format.to_f32(bits)), bits);
    ASSERT_EQ(format.from_f32(format.to_f32(bits | kSign)), bits | kSign);
  }
}

TEST_P(HalfFloats, NarrowingRoundsToNearestAndTiesToEven) {
  const Format& format = GetParam();
  for (uint16_t below = 0; below < format.infinity(); ++below) {
    const float middle = static_cast<float>((format.value(below) + format.value(below + 1)) / 2);
    ASSERT_EQ(format.from_f32(std::nextafter(middle, 0.0f)), below);
    ASSERT_EQ(format.from_f32(middle), below + below % 2);
    ASSERT_EQ(format.from_f32(-middle), (below + below % 2) | kSign);
    ASSERT_EQ(format.from_f32(std::nextafter(middle, INFINITY)), below + 1);
  }
  EXPECT_EQ(format.from_f32(std::numeric_limits<float>::max()), format.infinity());
  EXPECT_EQ(format.from_f32(std::numeric_limits<float>::denorm_min()), 0);
}

TEST_P(HalfFloats, ANanStaysOne) {
  const Format& format = GetParam();
  for (uint16_t bits = format.infinity() + 1; bits < kSign; ++bits) ASSERT_TRUE(std::isnan(format.to_f32(bits)));
  // One has only its lowest bit set, which narrowing drops, and another would carry into the sign.
  for (const uint32_t bits : {0x7f800001u, 0x7fffffffu, 0xffffffffu, 0x7fc00000u}) {
    float nan;
    std::memcpy(&nan, &bits, sizeof(nan));
    EXPECT_TRUE(std::isnan(format.to_f32(format.from_f32(nan)))) << bits;
  }
}

INSTANTIATE_TEST_SUITE_P(, HalfFloats,
                         testing::Values(Format{"f16", 10, 15, f16_to_f32, f32_to_f16},
                                         Format{"bf16", 7, 127, bf16_to_f32, f32_to_bf16}),
                         testing::PrintToStringParamName());

TEST(DTypes, ArraysConvertByTheirType) {
  const std::vector<float> values = {1, -2.5};
  std::vector<uint16_t> halves(2);
  std::vector<float> back(2);
  narrow(values.data(), halves.data(), DType::f16, 2);
  EXPECT_EQ(halves, (std::vector<uint16_t>{0x3c00, 0xc100}));
  narrow(values.data(), halves.data(), DType::bf16, 2);
  EXPECT_EQ(halves, (std::vector<uint16_t>{0x3f80, 0xc020}));
  widen(halves.data(), DType::bf16, back.data(), 2);
  EXPECT_EQ(back, values);
  EXPECT_TRUE(throws([&] { widen(halves.data(), DType::u16, back.data(), 2); }, "a float type, found uint16"));
}

}  // namespace
}  // namespace turbo::test
