#include "turbo/weights/finite.h"

#include <gtest/gtest.h>

#include <cmath>
#include <vector>

namespace turbo {
namespace {

TEST(Finite, AgreesWithIsfiniteOnEverySixteenBitValue) {
  for (uint32_t bits = 0; bits <= 0xffff; ++bits) {
    const auto value = static_cast<uint16_t>(bits);
    ASSERT_EQ(all_finite(Tensor::host(&value, DType::f16, 1, 1)), std::isfinite(f16_to_f32(value)));
    ASSERT_EQ(all_finite(Tensor::host(&value, DType::bf16, 1, 1)), std::isfinite(bf16_to_f32(value)));
  }
}

TEST(Finite, LooksAtEveryElementOfTheViewAndNoOther) {
  for (int bad = 0; bad < 3 * 40; ++bad) {
    std::vector<float> values(3 * 40, 3e38f);
    values[bad] = bad % 2 ? NAN : -INFINITY;
    EXPECT_EQ(all_finite(Tensor::host(values.data(), DType::f32, 3, 40).slice_columns(0, 37)), bad % 40 >= 37);
  }
}

}  // namespace
}  // namespace turbo
