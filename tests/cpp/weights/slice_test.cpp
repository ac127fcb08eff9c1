#include "turbo/weights/slice.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "turbo/core/error.h"

namespace turbo {
namespace {

TEST(Slice, SharesCoverEverythingOnceAndRankZeroHasTheMost) {
  for (int units = 1; units <= 20; ++units) {
    for (int ranks = 1; ranks <= 8; ++ranks) {
      const int64_t most = share_of(units, {0, ranks}).count;
      int64_t next = 0;
      for (int rank = 0; rank < ranks; ++rank) {
        const Range share = share_of(units, {rank, ranks});
        EXPECT_EQ(share.first, next);
        EXPECT_TRUE(share.count == most || share.count == most - 1);
        next += share.count;
      }
      EXPECT_EQ(next, units);
    }
  }
}

TEST(Slice, EveryQueryHeadFindsItsKvHeadOnItsOwnRank) {
  for (const auto& [heads, kv_heads] : {std::pair{16, 2}, {64, 8}, {12, 12}, {28, 4}, {9, 3}, {8, 1}}) {
    for (int ranks = 1; ranks <= heads; ++ranks) {
      if (!heads_divide(heads, kv_heads, ranks)) continue;
      for (int rank = 0; rank < ranks; ++rank) {
        const Range queries = share_of(heads, {rank, ranks}), kv = kv_heads_of(kv_heads, {rank, ranks});
        for (int head = 0; head < queries.count; ++head) {
          EXPECT_EQ(kv.first + head / (queries.count / kv.count), (queries.first + head) / (heads / kv_heads));
        }
      }
    }
  }
  EXPECT_TRUE(heads_divide(16, 2, 8));
  EXPECT_FALSE(heads_divide(28, 4, 8));
  EXPECT_FALSE(heads_divide(12, 3, 2));
}

class SliceOfFourBits : public testing::Test {
 protected:
  uint8_t weight[6][64] = {}, zeros[6][4] = {};
  float scales[6][4] = {}, bias[6] = {};
  const HostMatrix whole{{6, 128, {DType::f32, 4, 32, true}},
                         Tensor::host(weight, DType::u8, 6, 64),
                         Tensor::host(scales, DType::f32, 6, 4),
                         Tensor::host(zeros, DType::u8, 6, 4),
                         Tensor::host(bias, DType::f32, 6, 1)};
};

TEST_F(SliceOfFourBits, RowsTakeTheirScalesZerosAndBias) {
  const HostMatrix part = slice(whole, Cut::of_rows(whole.shape, {2, 3}));
  EXPECT_EQ(part.shape.rows, 3);
  EXPECT_EQ(part.shape.columns, 128);
  EXPECT_EQ(part.weight.data, weight[2]);
  EXPECT_EQ(part.scales.data, scales[2]);
  EXPECT_EQ(part.zeros.data, zeros[2]);
  EXPECT_EQ(part.bias.data, &bias[2]);
  EXPECT_EQ(part.bias.rows, 3);
}

TEST_F(SliceOfFourBits, ColumnsAreStridedViewsOfWholeGroups) {
  const HostMatrix part = slice(whole, Cut::of_columns(whole.shape, {32, 64}, {1, 3}));
  EXPECT_EQ(part.shape.columns, 64);
  EXPECT_EQ(part.weight.columns, 32);
  EXPECT_EQ(part.weight.row<uint8_t>(5), &weight[5][16]);
  EXPECT_EQ(part.scales.columns, 2);
  EXPECT_EQ(part.scales.row<float>(5), &scales[5][1]);
  EXPECT_EQ(part.zeros.row<uint8_t>(5), &zeros[5][1]);
}

TEST_F(SliceOfFourBits, OnlyRankZeroAddsTheBiasOfASum) {
  EXPECT_TRUE(slice(whole, Cut::of_columns(whole.shape, {0, 64}, {0, 2})).bias);
  EXPECT_FALSE(slice(whole, Cut::of_columns(whole.shape, {64, 64}, {1, 2})).bias);
}

TEST_F(SliceOfFourBits, ACutInsideAGroupIsRefused) {
  EXPECT_THROW(slice(whole, Cut::of_columns(whole.shape, {16, 32}, {1, 2})), Error);
}

TEST(Slice, PickedColumnsFitTheirShapeAndKeepEachWeightsScaleAndZero) {
  std::mt19937 random(5);
  uint8_t weight[3][192], zeros[3][3];
  const float scales[3][3] = {{1, 2, 3}, {4, 5, 6}, {7, 8, 9}};
  std::generate_n(&weight[0][0], sizeof(weight), std::ref(random));
  std::iota(&zeros[0][0], &zeros[0][0] + sizeof(zeros), 0);
  const HostMatrix whole{{3, 384, {DType::f32, 4, 128, true}},
                         Tensor::host(weight, DType::u8, 3, 192),
                         Tensor::host(scales, DType::f32, 3, 3),
                         Tensor::host(zeros, DType::u8, 3, 3),
                         {}};
  const auto value = [](const HostMatrix& matrix, int row, int column) {
    const int group = column / matrix.shape.format.group;
    const int integer = matrix.weight.row<uint8_t>(row)[column / 2] >> column % 2 * 4 & 15;
    return (integer - matrix.zeros.row<uint8_t>(row)[group]) * matrix.scales.row<float>(row)[group];
  };
  std::vector<int32_t> order(384);
  std::iota(order.begin(), order.end(), 0);
  for (int shuffles = 0; shuffles < 20; ++shuffles) {
    for (const int ranks : {2, 3, 4, 8, 16, 48}) {
      std::vector<int> taken(384);
      for (int rank = 0; rank < ranks; ++rank) {
        const Range inputs = share_of(384, {rank, ranks});
        const MatrixShape shape = picked_shape(whole.shape, inputs.count, shuffles > 0);
        const std::vector<int32_t> columns = columns_taking(inputs, order, whole.shape.format, shape.columns);
        const PickedMatrix picked = pick_columns(whole, columns);
        ASSERT_EQ(picked.matrix.shape.format, shape.format);
        ASSERT_LT(shape.columns, 384);
        for (int c = 0; c < shape.columns; ++c) {
          if (columns[c] < 0) continue;
          ++taken[columns[c]];
          ASSERT_EQ(order[columns[c]] / inputs.count, rank);
          for (int row = 0; row < 3; ++row) ASSERT_EQ(value(picked.matrix, row, c), value(whole, row, columns[c]));
        }
      }
      EXPECT_EQ(taken, std::vector<int>(384, 1));
    }
    std::shuffle(order.begin(), order.end(), random);
  }
}

}  // namespace
}  // namespace turbo
