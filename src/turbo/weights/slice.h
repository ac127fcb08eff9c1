// Cutting weights for tensor parallelism. A slice is a view, and what is picked is a copy.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "turbo/ops/matrix.h"

namespace turbo {

struct Shard {
  int rank = 0;
  int count = 1;
};

struct Range {
  int64_t first = 0;
  int64_t count = 0;

  Range times(int64_t unit) const { return {first * unit, count * unit}; }
  bool operator==(const Range& other) const { return first == other.first && count == other.count; }
};

// A rank's part of `units` things. The first ranks take the remainder, so none has more than rank 0.
Range share_of(int64_t units, Shard shard);

// Whether each rank can have the same number of query heads, together with the whole KV heads that they read.
bool heads_divide(int heads, int kv_heads, int ranks);

// With fewer KV heads than ranks, neighbouring ranks hold copies of one.
Range kv_heads_of(int kv_heads, Shard shard);

// A matrix's columns can be cut at multiples of this.
inline int64_t column_unit(const MatrixFormat& format) { return format.quantized() ? format.group : 8; }

// What a rank keeps of a matrix.
struct Cut {
  Range rows;
  Range columns;
  bool bias = true;

  // The rank computes some of the outputs.
  static Cut of_rows(const MatrixShape& whole, Range rows) { return {rows, {0, whole.columns}, true}; }
  // The rank computes a term of every output. The terms are summed, so only rank 0 adds the bias.
  static Cut of_columns(const MatrixShape& whole, Range columns, Shard shard) {
    return {{0, whole.rows}, columns, shard.rank == 0};
  }
};

HostMatrix slice(const HostMatrix& whole, const Cut& cut);

// A matrix with memory of its own.
struct PickedMatrix {
  HostMatrix matrix;
  std::vector<std::unique_ptr<uint8_t[]>> storage;
};

PickedMatrix pick_rows(const HostMatrix& whole, const int32_t* rows, int64_t count);

// Inputs that do not fill whole groups are picked out of them into groups of this size, and padded.
inline constexpr int kPickedGroup = 32;

// A shape that holds any `inputs` of the columns: neighbours, or `scattered` ones.
MatrixShape picked_shape(const MatrixShape& whole, int64_t inputs, bool scattered);

// The stored columns that take `inputs`, where column c takes input order[c]. Those of each stored group start a new
// picked group, and -1 pads the list to `count`.
std::vector<int32_t> columns_taking(Range inputs, const std::vector<int32_t>& order, const MatrixFormat& format,
                                    int64_t count);

// `columns` is such a list. Padding gets some finite weight, so its input must be 0. The bias is still `whole`'s.
PickedMatrix pick_columns(const HostMatrix& whole, const std::vector<int32_t>& columns);

}  // namespace turbo
