#include "turbo/weights/unpack.h"

#include <algorithm>

#include "turbo/core/error.h"

namespace turbo {
namespace {

constexpr int64_t kTile = 64;  // a side of the squares that are transposed while in cache
constexpr int64_t kLine = 16;  // words in a cache line

template <class T>
void transpose_tiles(const Tensor& source, const Tensor& target) {
  for (int64_t top = 0; top < target.rows; top += kTile) {
    for (int64_t left = 0; left < target.columns; left += kTile) {
      const int64_t height = std::min(kTile, target.rows - top), width = std::min(kTile, target.columns - left);
      T tile[kTile][kTile];  // rows a power of two apart would evict one another
      for (int64_t c = 0; c < width; ++c) std::copy_n(source.row<T>(left + c) + top, height, tile[c]);
      for (int64_t r = 0; r < height; ++r) {
        T* row = target.row<T>(top + r) + left;
        for (int64_t c = 0; c < width; ++c) row[c] = tile[c][r];
      }
    }
  }
}

// kLine squares of 8 x 8 nibbles, side by side so that their transposition vectorises.
using Squares = uint32_t[8][kLine];

// Swaps the blocks of kSide x kSide nibbles that lie across the diagonal of each block twice as large.
template <int kSide, uint32_t kLowBlocks>
void swap_blocks(Squares& squares) {
  for (int row = 0; row < 8; ++row) {
    if (row & kSide) continue;
    for (int64_t lane = 0; lane < kLine; ++lane) {
      const uint32_t difference = (squares[row][lane] >> 4 * kSide ^ squares[row + kSide][lane]) & kLowBlocks;
      squares[row][lane] ^= difference << 4 * kSide;
      squares[row + kSide][lane] ^= difference;
    }
  }
}

// At most [8 * kLine, kLine] words to [8 * kLine, kLine]: whole cache lines on both sides.
void unpack_awq_tile(const Tensor& source, const Tensor& target) {
  constexpr int kRowOfNibble[8] = {0, 2, 4, 6, 1, 3, 5, 7};
  Squares tile[kLine] = {};
  for (int64_t column = 0; column < source.rows; ++column) {
    std::copy_n(source.row<uint32_t>(column), source.columns, tile[column / 8][column % 8]);
  }
  for (Squares& squares : tile) {
    swap_blocks<4, 0x0000ffff>(squares);
    swap_blocks<2, 0x00ff00ff>(squares);
    swap_blocks<1, 0x0f0f0f0f>(squares);
  }
  for (int64_t lane = 0; lane < source.columns; ++lane) {
    for (int nibble = 0; nibble < 8; ++nibble) {
      uint32_t* row = target.row<uint32_t>(8 * lane + kRowOfNibble[nibble]);
      for (int64_t word = 0; word < target.columns; ++word) row[word] = tile[word][nibble][lane];
    }
  }
}

}  // namespace

void transpose(const Tensor& source, const Tensor& target) {
  require(source.dtype == target.dtype && size_of(source.dtype) >= 2 && source.rows == target.columns &&
              source.columns == target.rows,
          "transpose: ", source, " does not transpose to ", target);
  if (size_of(source.dtype) == 2) {
    transpose_tiles<uint16_t>(source, target);
  } else {
    transpose_tiles<uint32_t>(source, target);
  }
}

void unpack_awq(const Tensor& source, const Tensor& target) {
  require(source.dtype == DType::i32 && target.dtype == DType::i32 && source.rows == 8 * target.columns &&
              8 * source.columns == target.rows,
          "unpack_awq: ", source, " does not unpack to ", target);
  for (int64_t lane = 0; lane < source.columns; lane += kLine) {
    const int64_t lanes = std::min(kLine, source.columns - lane);
    const Tensor from = source.slice_columns(lane, lanes), to = target.slice_rows(8 * lane, 8 * lanes);
    for (int64_t word = 0; word < target.columns; word += kLine) {
      const int64_t words = std::min(kLine, target.columns - word);
      unpack_awq_tile(from.slice_rows(8 * word, 8 * words), to.slice_columns(word, words));
    }
  }
}

void gather_nibbles(const Tensor& source, const Tensor& order, const Tensor& target) {
  require(source.dtype == DType::i32 && target.dtype == DType::i32 && order.dtype == DType::i32 &&
              source.rows == target.rows && source.columns == target.columns && order.rows == 1 &&
              order.columns == 8 * source.columns,
          "gather_nibbles: ", source, " in the order ", order, " does not give ", target);
  const uint32_t* columns = order.as<uint32_t>();
  require(std::all_of(columns, columns + order.columns, [&](uint32_t column) { return column < order.columns; }),
          "gather_nibbles: the order names a column outside 0 to ", order.columns - 1);
  for (int64_t r = 0; r < target.rows; ++r) {
    const uint32_t* from = source.row<uint32_t>(r);
    uint32_t* to = target.row<uint32_t>(r);
    for (int64_t word = 0; word < target.columns; ++word) {
      uint32_t packed = 0;
      for (int nibble = 0; nibble < 8; ++nibble) {
        const uint32_t column = columns[8 * word + nibble];
        packed |= (from[column / 8] >> 4 * (column % 8) & 15) << 4 * nibble;
      }
      to[word] = packed;
    }
  }
}

}  // namespace turbo
