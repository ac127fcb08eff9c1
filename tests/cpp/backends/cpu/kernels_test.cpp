#include "turbo/backends/cpu/kernels.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "turbo/core/error.h"

namespace turbo::cpu {
namespace {

TEST(InstructionSet, IsACap) {
  const std::string best = choose_kernels(nullptr).isa;
  EXPECT_EQ(choose_kernels("").isa, best);
  EXPECT_EQ(choose_kernels("avx512").isa, best);
  EXPECT_STREQ(choose_kernels("scalar").isa, "scalar");
}

TEST(InstructionSet, AnUnknownNameIsRefused) {
  try {
    choose_kernels("sse2");
    FAIL();
  } catch (const DeviceError& error) {
    EXPECT_STREQ(error.what(), "TURBO_ISA: expected scalar, avx2 or avx512, found 'sse2'");
  }
}

TEST(Kernels, ExpIsWithinTwoUlpsDownToSubnormals) {
  for (const char* isa : {"scalar", "avx2"}) {
    std::vector<float> x(100001);
    for (size_t i = 0; i < x.size(); ++i) x[i] = -87.f * i / (x.size() - 1);
    std::vector<float> y = x;
    choose_kernels(isa).weigh(y.data(), y.size(), 0, 1);
    for (size_t i = 0; i < x.size(); ++i) {
      ASSERT_NEAR(y[i] / std::exp(double{x[i]}), 1, 2 * std::numeric_limits<float>::epsilon()) << isa << " " << x[i];
    }
    std::vector<float> edges{0, -88, -1e30f, -INFINITY};
    choose_kernels(isa).weigh(edges.data(), edges.size(), 0, 1);
    EXPECT_EQ(edges, (std::vector<float>{1, 0, 0, 0}));
  }
}

// The portable kernels convert fp16 by hand.
TEST(Kernels, ReadEveryFp16Weight) {
  const PanelLayout layout = panel_layout({kPanelRows, 1, {DType::f16}});
  for (const char* isa : {"scalar", "avx2"}) {
    const Kernels kernels = choose_kernels(isa);
    for (int first = 0; first < 1 << 16; first += kPanelRows) {
      struct {
        float biases[kPanelRows];
        uint16_t weights[kPanelRows];
      } panel{};
      for (int row = 0; row < kPanelRows; ++row) panel.weights[row] = first + row;
      const float one = 1;
      float out[kPanelRows];
      kernels.linear({&layout, reinterpret_cast<uint8_t*>(&panel), kPanelRows, 1, &one, out, 0, Epilogue::store, 1, 1});
      for (int row = 0; row < kPanelRows; ++row) {
        const float expected = f16_to_f32(first + row);
        ASSERT_TRUE(std::isnan(expected) ? std::isnan(out[row]) : out[row] == expected) << isa << " " << first + row;
      }
    }
  }
}

}  // namespace
}  // namespace turbo::cpu
