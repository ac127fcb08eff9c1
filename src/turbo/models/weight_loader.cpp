#include "turbo/models/weight_loader.h"

#include <algorithm>
#include <numeric>

#include "turbo/core/error.h"
#include "turbo/core/transfer.h"

namespace turbo {

Matrix WeightLoader::matrix(const FusedMatrix& fused) {
  const StoredMatrix& first = fused.parts.front();
  Matrix matrix = backend_.create_matrix(first.name, fused.shape(), first.looked_up ? looked_up_ : Memory::device);
  const bool interleaved = fused.fusion == Fusion::interleaved;
  const int copies = std::max(fused.experts, 1);
  for (int copy = 0; copy < copies; ++copy) {
    int64_t first_row = matrix.shape.rows / copies * copy;
    for (StoredMatrix part : fused.parts) {
      if (fused.experts > 0) part.name += concat(".", copy);
      write(matrix, part, first_row, interleaved ? fused.parts.size() : 1);
      first_row += interleaved ? 1 : part.cut.rows.count;
    }
  }
  return matrix;
}

Buffer WeightLoader::norm_weight(const std::string& name, int64_t size) {
  return constant(name, read_floats(name, size));
}

Buffer WeightLoader::columns_of(const std::string& name, int64_t rows, int64_t columns,
                                const std::vector<Range>& kept) {
  const std::vector<float> whole = read_floats(name, columns, rows);
  std::vector<float> values;
  for (int64_t row = 0; row < rows; ++row) {
    for (const Range& range : kept) {
      const float* first = &whole[row * columns + range.first];
      values.insert(values.end(), first, first + range.count);
    }
  }
  return upload(name, Tensor::host(values.data(), DType::f32, rows, values.size() / rows));
}

Buffer WeightLoader::column_order(const StoredMatrix& matrix) {
  const std::vector<int32_t> order = read_order(matrix.column_order, matrix.shape.columns);
  const Range& inputs = matrix.cut.columns;
  std::vector<int32_t> taken = columns_taking(inputs, order, matrix.shape.format, matrix.kept_shape().columns);
  for (int32_t& column : taken) column = column < 0 ? -1 : order[column] - inputs.first;
  return upload(matrix.name + ".column_order", Tensor::host(taken.data(), DType::i32, 1, taken.size()));
}

Buffer WeightLoader::constant(const std::string& name, const std::vector<float>& values) {
  return upload(name, Tensor::host(values.data(), DType::f32, 1, values.size()));
}

HostTensor WeightLoader::read(const std::string& name, DType dtype, int64_t rows, int64_t columns) {
  HostTensor stored = source_.read(name);
  const Tensor& found = stored.tensor;
  require<ModelError>(found.dtype == dtype && found.rows == rows && found.columns == columns, name, ": expected ",
                      Tensor::host(nullptr, dtype, rows, columns), ", found ", found);
  return stored;
}

std::vector<float> WeightLoader::read_floats(const std::string& name, int64_t columns, int64_t rows) {
  const HostTensor stored = source_.read(name);
  const Tensor& found = stored.tensor;
  require<ModelError>(is_float(found.dtype) && found.rows == rows && found.columns == columns, name, ": expected [",
                      rows, ", ", columns, "] of a float type, found ", found);
  std::vector<float> values(found.size());
  for (int64_t row = 0; row < rows; ++row) widen(found.row<char>(row), found.dtype, &values[row * columns], columns);
  return values;
}

std::vector<int32_t> WeightLoader::read_order(const std::string& name, int64_t size) {
  std::vector<int32_t> order(size);
  if (name.empty()) {
    std::iota(order.begin(), order.end(), 0);
    return order;
  }
  std::copy_n(read(name, DType::i32, 1, size).tensor.as<int32_t>(), size, order.begin());
  std::vector<bool> taken(size);
  for (const int32_t input : order) {
    require<ModelError>(input >= 0 && input < size, name, ": expected inputs 0 to ", size - 1, ", found ", input);
    require<ModelError>(!taken[input], name, ": expected each input once, found ", input, " twice");
    taken[input] = true;
  }
  return order;
}

PickedMatrix WeightLoader::kept_of(const HostMatrix& whole, const StoredMatrix& part) {
  const auto& [rows, columns, format] = part.shape;
  const Cut& cut = part.cut;
  if (!part.row_order.empty()) {
    return pick_rows(whole, &read_order(part.row_order, rows)[cut.rows.first], cut.rows.count);
  }
  if (!part.picked) return {slice(whole, cut), {}};
  const std::vector<int32_t> order = read_order(part.column_order, columns);
  return pick_columns(slice(whole, {cut.rows, {0, columns}, cut.bias}),
                      columns_taking(cut.columns, order, format, part.kept_shape().columns));
}

void WeightLoader::write(Matrix& matrix, const StoredMatrix& part, int64_t first_row, int64_t row_step) {
  const auto& [rows, columns, format] = part.shape;
  HostTensor weight, scales, zeros;
  if (format.quantized()) {
    weight = read(part.name + ".weight", DType::u8, rows, columns * format.bits / 8);
    scales = read(part.name + ".scales", format.dtype, rows, columns / format.group);
    if (format.zeros) zeros = read(part.name + ".zeros", DType::u8, rows, columns / format.group);
  } else {
    weight = read(part.name + ".weight", format.dtype, rows, columns);
  }
  std::vector<float> bias = part.bias ? read_floats(part.name + ".bias", rows) : std::vector<float>();
  for (float& value : bias) value *= part.bias_scale;
  const PickedMatrix kept = kept_of({part.shape, weight.tensor, scales.tensor, zeros.tensor,
                                     part.bias ? Tensor::host(bias.data(), DType::f32, rows, 1) : Tensor{}},
                                    part);
  try {
    backend_.write_rows(matrix, kept.matrix, first_row, row_step);
  } catch (const ModelError& error) {
    fail<ModelError>(part.name, ": ", error.what());
  }
}

Buffer WeightLoader::upload(const std::string& name, const Tensor& values) {
  Buffer buffer = backend_.allocator().allocate(name, values.dtype, values.rows, values.columns, backend_.stream());
  copy(backend_.allocator(), *buffer, values, backend_.stream());
  return buffer;
}

}  // namespace turbo
