#include "turbo/weights/unpack.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "turbo/core/error.h"

namespace turbo {
namespace {

struct Words {
  Words(int64_t rows, int64_t columns, uint32_t seed)
      : values(rows * columns), tensor(Tensor::host(values.data(), DType::i32, rows, columns)) {
    std::generate(values.begin(), values.end(), std::mt19937(seed));
  }
  uint32_t nibble(int64_t row, int64_t index) const {
    return tensor.row<uint32_t>(row)[index / 8] >> index % 8 * 4 & 15;
  }

  std::vector<uint32_t> values;
  Tensor tensor;
};

template <class T>
void check_transpose(DType dtype, int64_t rows, int64_t columns) {
  std::vector<T> source(rows * columns), target(source.size());
  std::iota(source.begin(), source.end(), 1);
  transpose(Tensor::host(source.data(), dtype, rows, columns), Tensor::host(target.data(), dtype, columns, rows));
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = 0; c < columns; ++c) ASSERT_EQ(target[c * rows + r], source[r * columns + c]) << r << ", " << c;
  }
}

TEST(Unpack, TransposesAtTileEdges) {
  for (int64_t rows : {1, 63, 64, 129}) {
    for (int64_t columns : {1, 64, 65, 130}) {
      check_transpose<uint16_t>(DType::bf16, rows, columns);
      check_transpose<uint32_t>(DType::i32, rows, columns);
    }
  }
}

TEST(Unpack, UndoesAwqInterleavingAtTileEdges) {
  constexpr int kNibbleOfRow[8] = {0, 4, 1, 5, 2, 6, 3, 7};
  for (int64_t rows : {8, 120, 128, 264}) {
    for (int64_t columns : {8, 128, 136, 288}) {
      const Words source(columns, rows / 8, 1), target(rows, columns / 8, 2);
      unpack_awq(source.tensor, target.tensor);
      for (int64_t r = 0; r < rows; ++r) {
        for (int64_t c = 0; c < columns; ++c) {
          ASSERT_EQ(target.nibble(r, c), source.nibble(c, r / 8 * 8 + kNibbleOfRow[r % 8])) << r << ", " << c;
        }
      }
    }
  }
}

TEST(Unpack, SharesOfTheRowsAddUpToTheWhole) {
  const Words source(64, 40, 1), whole(320, 8, 2), shared(320, 8, 3);
  unpack_awq(source.tensor, whole.tensor);
  unpack_awq(source.tensor.slice_columns(19, 21), shared.tensor.slice_rows(152, 168));
  unpack_awq(source.tensor.slice_columns(0, 19), shared.tensor.slice_rows(0, 152));
  EXPECT_EQ(shared.values, whole.values);
}

TEST(Unpack, GathersNibblesInTheOrderGiven) {
  const Words source(5, 12, 1), target(5, 12, 2);
  std::vector<int32_t> order(96);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), std::mt19937(3));
  const Tensor columns = Tensor::host(order.data(), DType::i32, 1, 96);
  gather_nibbles(source.tensor, columns, target.tensor);
  for (int r = 0; r < 5; ++r) {
    for (int c = 0; c < 96; ++c) ASSERT_EQ(target.nibble(r, c), source.nibble(r, order[c]));
  }
  for (int32_t outside : {-1, 96}) {
    order[7] = outside;
    EXPECT_THROW(gather_nibbles(source.tensor, columns, target.tensor), Error);
  }
}

TEST(Unpack, RefusesShapesThatDoNotMatch) {
  const Words source(16, 4, 1), target(16, 4, 2);
  EXPECT_THROW(transpose(source.tensor, target.tensor), Error);
  EXPECT_THROW(unpack_awq(source.tensor, target.tensor), Error);
}

}  // namespace
}  // namespace turbo
