#include "turbo/weights/slice.h"

#include <algorithm>

#include "turbo/core/error.h"

namespace turbo {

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

std::vector<int32_t> slice_column_order(const Tensor& order, Range inputs) {
  std::vector<int32_t> local(order.columns);
  for (int64_t column = 0; column < order.columns; ++column) {
    const int64_t input = order.as<int32_t>()[column] - inputs.first;
    local[column] = input >= 0 && input < inputs.count ? static_cast<int32_t>(input) : -1;
  }
  return local;
}

}  // namespace turbo
