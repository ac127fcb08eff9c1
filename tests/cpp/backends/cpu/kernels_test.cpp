#include "turbo/backends/cpu/kernels.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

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
    EXPECT_STREQ(error.what(), "TURBO_ISA: expected scalar, avx2, avx512bw or avx512, found 'sse2'");
  }
}

TEST(Kernels, ExpIsWithinTwoUlpsDownToSubnormals) {
  for (const char* isa : kInstructionSets) {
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

// A matrix of kMatrixRows rows, all zeros until it is written to, and its product with one token.
class OneBlock {
 public:
  OneBlock(const char* isa, int64_t columns, const MatrixFormat& format)
      : product_(product_for(choose_kernels(isa), format)),
        layout_(panel_layout({kMatrixRows, columns, format})),
        panels_(2 * layout_.panel_bytes) {}

  // The first panel's.
  template <class T>
  T* scales() {
    return reinterpret_cast<T*>(&panels_[kBiasBytes]);
  }
  template <class T>
  T* weights() {
    return reinterpret_cast<T*>(&panels_[kBiasBytes + layout_.weights_offset]);
  }

  std::vector<float> times(const std::vector<float>& x) const {
    std::vector<uint8_t> inputs(staged_bytes(1, layout_.columns));
    std::vector<float> sums(kBlockRows);
    product_.stage(x.data(), layout_.columns, inputs.data(), 0);
    product_.multiply({1, kPanelRows, nullptr, 0, Epilogue::store, 1, 1, &layout_, panels_.data(), inputs.data()},
                      sums.data());
    return sums;
  }

 private:
  Product product_;
  PanelLayout layout_;
  std::vector<uint8_t> panels_;
};

// The portable kernels convert fp16 by hand.
TEST(Kernels, ReadEveryFp16Weight) {
  for (const char* isa : kInstructionSets) {
    OneBlock block(isa, 1, {DType::f16});
    for (int first = 0; first < 1 << 16; first += kPanelRows) {
      std::iota(block.weights<uint16_t>(), block.weights<uint16_t>() + kPanelRows, first);
      const std::vector<float> out = block.times({1});
      for (int row = 0; row < kPanelRows; ++row) {
        const float expected = f16_to_f32(first + row);
        ASSERT_TRUE(std::isnan(expected) ? std::isnan(out[row]) : out[row] == expected) << isa << " " << first + row;
      }
    }
  }
}

// Without VNNI, the sums of 4-bit weights come within a tenth of overflowing 16 bits.
TEST(Kernels, TheLargestIntegersDoNotOverflow) {
  for (const char* isa : kInstructionSets) {
    for (const int bits : {4, 8}) {
      OneBlock block(isa, kInputGroup, {DType::f32, bits, kInputGroup, true});
      std::fill_n(block.scales<float>(), kPanelRows, 1.f);
      std::fill_n(block.weights<uint8_t>(), kPanelRows * kInputGroup * bits / 8, 0xff);
      for (const float x : {3.f, -3.f}) {
        EXPECT_FLOAT_EQ(block.times(std::vector(kInputGroup, x))[0], kInputGroup * x * ((1 << bits) - 1)) << isa;
      }
    }
  }
}

TEST(Kernels, RoundingInputsHidesNoNanOrInfinityAndMakesNone) {
  for (const char* isa : kInstructionSets) {
    for (const int bits : {4, 8}) {
      OneBlock block(isa, kInputGroup, {DType::f32, bits, kInputGroup});
      std::fill_n(block.scales<float>(), kPanelRows, 1e-3f);
      for (const float odd : {NAN, -NAN, INFINITY, -INFINITY, 0.f, 1e-44f, 1e-37f, 1e35f}) {
        for (int column = 0; column < kInputGroup; ++column) {
          std::vector<float> x(kInputGroup, std::isfinite(odd) ? 0 : 1);
          x[column] = odd;
          ASSERT_EQ(std::isfinite(block.times(x)[0]), std::isfinite(odd)) << isa << ", " << bits << " bits, " << odd;
        }
      }
    }
  }
}

}  // namespace
}  // namespace turbo::cpu
