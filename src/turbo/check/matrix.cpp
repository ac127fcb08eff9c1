#include "turbo/check/matrix.h"

#include <algorithm>
#include <numeric>

#include "turbo/check/compare.h"
#include "turbo/check/rig.h"

namespace turbo::check {
namespace {

constexpr int64_t kRowGap = 3;  // elements: odd, so that most rows are not aligned for vector loads

float extreme_size(int64_t row, DType dtype) { return row % 3 == 2 ? 1e-7f : dtype == DType::f16 ? 3e4f : 1e6f; }

}  // namespace

std::string name_of(const MatrixCase& spec) {
  const MatrixFormat& format = spec.shape.format;
  const std::string integers = format.quantized() ? concat(format.fp8 ? "fp" : "int", format.bits, "_g", format.group,
                                                           format.zeros ? "_zeros_" : "_")
                                                  : "";
  const char* parts = spec.parts == Parts::whole ? "" : spec.parts == Parts::stacked ? "_stacked" : "_interleaved";
  return concat(integers, format.dtype, "_", spec.shape.rows, "x", spec.shape.columns, spec.bias ? "_bias" : "", parts,
                spec.extreme ? "_extreme" : "");
}

RandomMatrix::Table::Table(DType of, int64_t rows, int64_t width)
    : dtype(of), columns(width), bytes(rows * (width + kRowGap) * size_of(of), kPoison) {}

Tensor RandomMatrix::Table::view(int64_t first, int64_t count, int64_t step) const {
  if (bytes.empty()) return {};
  Tensor tensor = Tensor::host(&bytes[first * (columns + kRowGap) * size_of(dtype)], dtype, count, columns);
  tensor.stride = step * (columns + kRowGap);
  return tensor;
}

RandomMatrix::RandomMatrix(const MatrixCase& spec, Random& random) : spec_(spec), bias_(spec.shape.rows) {
  const auto [rows, columns, format] = spec.shape;
  if (format.quantized()) {
    weight_table_ = {DType::u8, rows, columns * format.bits / 8};
    scale_table_ = {format.dtype, rows, columns / format.group};
    if (format.zeros) zero_table_ = {DType::u8, rows, columns / format.group};
  } else {
    weight_table_ = {format.dtype, rows, columns};
  }
  if (spec.bias) {
    bias_table_ = {format.dtype, rows, 1};
    bias_ = rounded(random.values(rows), format.dtype);
  }
  for (int64_t row = 0; row < rows; ++row) draw_row(row, random);

  const auto reference = open_reference(limits(rows));
  Rig rig(*reference);
  const Matrix matrix = load(*reference);
  std::vector<int32_t> ids(rows);
  std::iota(ids.begin(), ids.end(), 0);
  const Embed embed{&matrix, rig.records("ids", ids), rig.blank("weights", DType::f32, rows, columns)};
  rig.run(embed);
  weights_ = rig.read_floats(embed.out);
}

void RandomMatrix::draw_row(int64_t row, Random& random) {
  const MatrixFormat& format = spec_.shape.format;
  const int64_t columns = spec_.shape.columns;
  if (spec_.bias) narrow(&bias_[row], bias_table_.row(row), format.dtype, 1);
  // The deviation of integer - zero is about a third of the range, and that of FP8's codes about 100.
  // Rows differ, so that a mixed-up scale shows.
  const float integers = format.fp8 ? 100 : format.quantized() ? static_cast<float>(1 << format.bits) / 3 : 1;
  const float size = spec_.extreme && row % 3 != 0
                         ? extreme_size(row, format.dtype)
                         : std::exp2(random.between(-2, 1)) / std::sqrt(static_cast<float>(columns)) / integers;
  if (!format.quantized()) {
    return narrow(random.values(columns, size).data(), weight_table_.row(row), format.dtype, columns);
  }

  std::generate_n(weight_table_.row(row), weight_table_.columns, [&] {
    const uint8_t byte = random.below(256);
    return format.fp8 && (byte & 0x7f) == 0x7f ? byte - 1 : byte;  // no NaN
  });
  // Symmetric quantisers write negative scales, and a group of zeros has a scale of 0.
  std::vector<float> scales(scale_table_.columns);
  for (float& scale : scales) scale = size * random.between(0.25f, 2) * (random.below(4) == 0 ? -1 : 1);
  if (random.below(8) == 0) scales[random.below(scales.size())] = 0;
  narrow(scales.data(), scale_table_.row(row), format.dtype, scales.size());
  if (format.zeros) {
    std::generate_n(zero_table_.row(row), scales.size(), [&] { return random.below(1 << format.bits); });
  }
}

OpLimits RandomMatrix::limits(int64_t tokens) const {
  OpLimits limits;
  limits.tokens = tokens;
  limits.sequences = 1;
  limits.matrix_columns = spec_.shape.columns;
  limits.quantized_elements = spec_.shape.format.quantized() ? spec_.shape.rows * spec_.shape.columns : 0;
  return limits;
}

Matrix RandomMatrix::load(Backend& backend) const {
  Matrix matrix = backend.create_matrix("matrix", spec_.shape);
  const int64_t rows = spec_.shape.rows, third = rows / 3;
  switch (spec_.parts) {
    case Parts::whole: write(backend, matrix, 0, rows, 1); break;
    case Parts::stacked:
      write(backend, matrix, 2 * third, rows - 2 * third, 1);
      write(backend, matrix, 0, third, 1);
      write(backend, matrix, third, third, 1);
      break;
    case Parts::interleaved:
      write(backend, matrix, 1, rows / 2, 2);
      write(backend, matrix, 0, rows - rows / 2, 2);
      break;
  }
  return matrix;
}

void RandomMatrix::write(Backend& backend, Matrix& matrix, int64_t first, int64_t count, int64_t step) const {
  if (count == 0) return;
  const HostMatrix part{{count, spec_.shape.columns, spec_.shape.format},
                        weight_table_.view(first, count, step),
                        scale_table_.view(first, count, step),
                        zero_table_.view(first, count, step),
                        bias_table_.view(first, count, step)};
  backend.write_rows(matrix, part, first, step);
}

double RandomMatrix::weight_error(DType act) const {
  const MatrixFormat& format = spec_.shape.format;
  // An fp32 weight or scale is rounded once, and so is the product of an integer and a scale.
  const int roundings = (format.dtype == DType::f32) + format.quantized();
  return roundings * (act == DType::f16 ? kUnitF16 : kUnitF32);
}

}  // namespace turbo::check
