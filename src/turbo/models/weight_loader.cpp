#include "turbo/models/weight_loader.h"

#include "turbo/core/error.h"
#include "turbo/core/transfer.h"

namespace turbo {

Matrix WeightLoader::matrix(const FusedMatrix& fused) {
  Matrix matrix = backend_.create_matrix(fused.parts.front().name, fused.shape());
  const bool interleaved = fused.fusion == Fusion::interleaved;
  int64_t first_row = 0;
  for (const StoredMatrix& part : fused.parts) {
    write(matrix, part, first_row, interleaved ? fused.parts.size() : 1);
    first_row += interleaved ? 1 : part.cut.rows.count;
  }
  return matrix;
}

Buffer WeightLoader::norm_weight(const std::string& name, int64_t size) {
  const HostTensor stored = read_floats(name, size);
  std::vector<float> values(size);
  widen(stored.tensor.data, stored.tensor.dtype, values.data(), size);
  return constant(name, values);
}

Buffer WeightLoader::column_order(const std::string& name, int64_t columns, Range inputs) {
  const HostTensor order = read(name, DType::i32, 1, columns);
  std::vector<bool> taken(columns);
  for (int64_t column = 0; column < columns; ++column) {
    const int32_t input = order.tensor.as<int32_t>()[column];
    require<ModelError>(input >= 0 && input < columns, name, ": expected inputs 0 to ", columns - 1, ", found ", input);
    require<ModelError>(!taken[input], name, ": expected each input once, found ", input, " twice");
    taken[input] = true;
  }
  return upload(name, Tensor::host(slice_column_order(order.tensor, inputs).data(), DType::i32, 1, columns));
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

HostTensor WeightLoader::read_floats(const std::string& name, int64_t size) {
  HostTensor stored = source_.read(name);
  const Tensor& found = stored.tensor;
  require<ModelError>(is_float(found.dtype) && found.rows == 1 && found.columns == size, name, ": expected [1, ", size,
                      "] of a float type, found ", found);
  return stored;
}

void WeightLoader::write(Matrix& matrix, const StoredMatrix& part, int64_t first_row, int64_t row_step) {
  const auto& [rows, columns, format] = part.shape;
  HostTensor weight, scales, zeros, bias;
  if (format.quantized()) {
    weight = read(part.name + ".weight", DType::u8, rows, columns * format.bits / 8);
    scales = read(part.name + ".scales", format.dtype, rows, columns / format.group);
    if (format.zeros) zeros = read(part.name + ".zeros", DType::u8, rows, columns / format.group);
  } else {
    weight = read(part.name + ".weight", format.dtype, rows, columns);
  }
  if (part.bias) {
    bias = read_floats(part.name + ".bias", rows);
    bias.tensor = bias.tensor.view(bias.tensor.dtype, rows, 1);
  }
  const HostMatrix whole{part.shape, weight.tensor, scales.tensor, zeros.tensor, bias.tensor};
  try {
    backend_.write_rows(matrix, slice(whole, part.cut), first_row, row_step);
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
