#include "turbo/core/tensor.h"

#include <numeric>

#include "support/throws.h"

namespace turbo::test {
namespace {

class Tensors : public testing::Test {
 protected:
  Tensors() { std::iota(values.begin(), values.end(), 0); }

  std::vector<int32_t> values = std::vector<int32_t>(24);
  Tensor table = Tensor::host(values.data(), DType::i32, 4, 6);
};

TEST_F(Tensors, ASliceKeepsItsStrideAndItsBuffer) {
  table.buffer.serial = 7;
  const Tensor inner = table.slice_columns(2, 3).slice_rows(1, 2);
  EXPECT_EQ(inner.row<int32_t>(0)[0], 8);
  EXPECT_EQ(inner.row<int32_t>(1)[2], 16);
  EXPECT_EQ(inner.size(), 6);
  EXPECT_EQ(inner.bytes(), (16 - 8 + 1) * 4);
  EXPECT_EQ(inner.buffer.serial, 7u);
  EXPECT_FALSE(inner.contiguous());
  EXPECT_TRUE(inner.first_rows(1).contiguous());
}

TEST_F(Tensors, AnEmptySliceIsPresentAndHasNoBytes) {
  EXPECT_TRUE(table.slice_rows(4, 0));
  EXPECT_EQ(table.slice_rows(4, 0).bytes(), 0);
  EXPECT_EQ(table.slice_columns(6, 0).bytes(), 0);
  EXPECT_FALSE(Tensor{});
}

TEST_F(Tensors, ASliceCannotLeaveItsView) {
  EXPECT_TRUE(throws([&] { table.slice_rows(3, 2); }, "rows 3 to 5 are outside [4, 6] int32"));
  EXPECT_TRUE(throws([&] { table.slice_rows(-1, 1); }, "rows -1 to 0"));
  EXPECT_TRUE(throws([&] { table.first_rows(-1); }, "rows 0 to -1"));
  EXPECT_TRUE(throws([&] { table.slice_columns(0, 3).slice_columns(1, 3); }, "columns 1 to 4 are outside [4, 3]"));
}

TEST_F(Tensors, AViewTakesLeadingContiguousBytes) {
  EXPECT_EQ(table.view(DType::i32, 2, 10).row<int32_t>(1)[0], 10);
  EXPECT_EQ(table.view(DType::u8, 1, 96).bytes(), table.bytes());
  EXPECT_TRUE(throws([&] { table.view(DType::u8, 1, 97); }, "cannot view [4, 6] int32 as [1, 97] uint8"));
  EXPECT_TRUE(throws([&] { table.slice_columns(0, 3).view(DType::i32, 1, 2); }, "cannot view"));
}

TEST_F(Tensors, SizesAre64Bit) {
  EXPECT_EQ(Tensor::host(nullptr, DType::f16, 1 << 20, 1 << 14).bytes(), int64_t{1} << 35);
}

}  // namespace
}  // namespace turbo::test
