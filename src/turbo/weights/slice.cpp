#include "turbo/weights/slice.h"

#include <algorithm>
#include <cstring>

#include "turbo/core/error.h"

namespace turbo {
namespace {

// Zeroed, of `like`'s type, and absent if that is.
Tensor add_table(PickedMatrix& owner, const Tensor& like, int64_t rows, int64_t columns) {
  if (!like) return {};
  owner.storage.push_back(std::make_unique<uint8_t[]>(rows * columns * size_of(like.dtype)));
  return Tensor::host(owner.storage.back().get(), like.dtype, rows, columns);
}

// Column c of the result is `source`'s column columns[c], or 0 for -1.
Tensor pick_elements(PickedMatrix& owner, const Tensor& source, const std::vector<int32_t>& columns) {
  const Tensor target = add_table(owner, source, source.rows, columns.size());
  const int64_t width = size_of(source.dtype);
  for (int64_t row = 0; row < target.rows; ++row) {
    const uint8_t* from = source.row<uint8_t>(row);
    uint8_t* to = target.row<uint8_t>(row);
    for (size_t c = 0; c < columns.size(); ++c) {
      if (columns[c] >= 0) std::memcpy(to + c * width, from + columns[c] * width, width);
    }
  }
  return target;
}

Tensor pick_nibbles(PickedMatrix& owner, const Tensor& source, const std::vector<int32_t>& columns) {
  const Tensor target = add_table(owner, source, source.rows, columns.size() / 2);
  for (int64_t row = 0; row < target.rows; ++row) {
    const uint8_t* from = source.row<uint8_t>(row);
    uint8_t* to = target.row<uint8_t>(row);
    const auto nibble = [from](int32_t column) { return column < 0 ? 0 : from[column / 2] >> column % 2 * 4 & 15; };
    for (int64_t i = 0; i < target.columns; ++i) to[i] = nibble(columns[2 * i]) | nibble(columns[2 * i + 1]) << 4;
  }
  return target;
}

}  // namespace

Range share_of(int64_t units, Shard shard) {
  const int64_t each = units / shard.count, extra = units % shard.count;
  return {shard.rank * each + std::min<int64_t>(shard.rank, extra), each + (shard.rank < extra)};
}

bool heads_divide(int heads, int kv_heads, int ranks) {
  return heads % ranks == 0 && (kv_heads % ranks == 0 || ranks % kv_heads == 0);
}

Range kv_heads_of(int kv_heads, Shard shard) {
  if (kv_heads >= shard.count) return share_of(kv_heads, shard);
  return {shard.rank / (shard.count / kv_heads), 1};
}

HostMatrix slice(const HostMatrix& whole, const Cut& cut) {
  const MatrixFormat& format = whole.shape.format;
  const int64_t unit = column_unit(format);
  require(cut.columns.first % unit == 0 && cut.columns.count % unit == 0, "slice: columns ", cut.columns.first, " to ",
          cut.columns.first + cut.columns.count, " do not lie on multiples of ", unit);
  // An element of `tensor` stands for `span` columns of the matrix.
  const auto part = [&](const Tensor& tensor, int64_t span) {
    if (!tensor) return tensor;
    return tensor.slice_rows(cut.rows.first, cut.rows.count)
        .slice_columns(cut.columns.first / span, cut.columns.count / span);
  };
  return {{cut.rows.count, cut.columns.count, format},
          part(whole.weight, format.bits == 4 ? 2 : 1),
          part(whole.scales, unit),
          part(whole.zeros, unit),
          whole.bias && cut.bias ? whole.bias.slice_rows(cut.rows.first, cut.rows.count) : Tensor{}};
}

PickedMatrix pick_rows(const HostMatrix& whole, const int32_t* rows, int64_t count) {
  PickedMatrix picked;
  const auto pick = [&](const Tensor& source) {
    const Tensor target = add_table(picked, source, count, source.columns);
    for (int64_t row = 0; row < target.rows; ++row) {
      std::memcpy(target.row<char>(row), source.row<char>(rows[row]), source.columns * size_of(source.dtype));
    }
    return target;
  };
  picked.matrix = {{count, whole.shape.columns, whole.shape.format},
                   pick(whole.weight),
                   pick(whole.scales),
                   pick(whole.zeros),
                   pick(whole.bias)};
  return picked;
}

MatrixShape picked_shape(const MatrixShape& whole, int64_t inputs, bool scattered) {
  MatrixShape shape{whole.rows, inputs, whole.format};
  if (!whole.format.quantized()) return shape;
  shape.format.group = kPickedGroup;
  if (scattered) {
    // Each stored group may leave a picked one with a single column.
    const int64_t padding = whole.columns / whole.format.group * (kPickedGroup - 1);
    shape.columns = std::min(whole.columns, (inputs + padding) / kPickedGroup * kPickedGroup);
  } else if (inputs % kPickedGroup != 0) {
    shape.columns = round_up(inputs, kPickedGroup) + kPickedGroup;  // only the two ends are padded
  }
  return shape;
}

std::vector<int32_t> columns_taking(Range inputs, const std::vector<int32_t>& order, const MatrixFormat& format,
                                    int64_t count) {
  std::vector<int32_t> columns;
  for (size_t column = 0; column < order.size(); ++column) {
    if (format.quantized() && column % format.group == 0) columns.resize(round_up(columns.size(), kPickedGroup), -1);
    if (order[column] >= inputs.first && order[column] < inputs.first + inputs.count) columns.push_back(column);
  }
  require(static_cast<int64_t>(columns.size()) <= count, "slice: ", columns.size(), " columns do not fit in ", count);
  columns.resize(count, -1);
  return columns;
}

PickedMatrix pick_columns(const HostMatrix& whole, const std::vector<int32_t>& columns) {
  const MatrixFormat& format = whole.shape.format;
  PickedMatrix picked{whole, {}};
  HostMatrix& matrix = picked.matrix;
  matrix.shape.columns = columns.size();
  matrix.weight = (format.bits == 4 ? pick_nibbles : pick_elements)(picked, whole.weight, columns);
  if (!format.quantized()) return picked;

  std::vector<int32_t> groups;
  for (size_t c = 0; c < columns.size(); c += kPickedGroup) groups.push_back(std::max(columns[c], 0) / format.group);
  matrix.shape.format.group = kPickedGroup;
  matrix.scales = pick_elements(picked, whole.scales, groups);
  matrix.zeros = pick_elements(picked, whole.zeros, groups);
  return picked;
}

}  // namespace turbo
