#include "turbo/core/error.h"
#include "turbo/ops/validate.h"

namespace turbo {
namespace {

std::string describe(const MatrixShape& shape) {
  const MatrixFormat& format = shape.format;
  if (!format.quantized()) return concat(shape.columns, " columns of ", format.dtype);
  return concat(shape.columns, " columns of ", format.bits, format.fp8 ? "-bit floats" : " bits", " in groups of ",
                format.group, ", with ", format.dtype, " scales and ", format.zeros ? "" : "no ", "zeros");
}

void expect(const char* role, const Tensor& found, DType dtype, int64_t rows, int64_t columns) {
  const Tensor expected = Tensor::host(nullptr, dtype, rows, columns);
  require<ModelError>(static_cast<bool>(found), "write_rows: ", role, ": expected ", expected, ", found nothing");
  require<ModelError>(found.dtype == dtype && found.rows == rows && found.columns == columns, "write_rows: ", role,
                      ": expected ", expected, ", found ", found);
  require<ModelError>(rows == 1 || found.stride >= columns, "write_rows: ", role, ": expected a stride of at least ",
                      columns, ", found ", found.stride);
}

void expect_absent(const char* role, const Tensor& found) {
  require<ModelError>(!found, "write_rows: ", role, ": expected none in this format, found ", found);
}

}  // namespace

void validate_shape(const std::string& name, const MatrixShape& shape) {
  const MatrixFormat& format = shape.format;
  require<ModelError>(shape.rows >= 1, name, ": expected at least one row, found ", shape.rows);
  require<ModelError>(shape.columns >= 8 && shape.columns % 8 == 0, name,
                      ": expected a number of columns that is a positive multiple of 8, found ", shape.columns);
  require<ModelError>(is_float(format.dtype), name, ": expected a float type, found ", format.dtype);
  require<ModelError>(!format.fp8 || (format.bits == 8 && !format.zeros), name, ": FP8 has 8 bits and no zeros");
  if (!format.quantized()) {
    require<ModelError>(format.group == 0 && !format.zeros, name, ": dense weights have no groups or zeros");
    return;
  }
  require<ModelError>(format.bits == 4 || format.bits == 8, name, ": expected 4 or 8 bits, found ", format.bits);
  require<ModelError>(format.group == 32 || format.group == 64 || format.group == 128, name,
                      ": expected groups of 32, 64 or 128, found ", format.group);
  require<ModelError>(shape.columns % format.group == 0, name, ": groups of ", format.group, " do not divide ",
                      shape.columns, " columns");
}

void validate_rows(const MatrixShape& whole, const HostMatrix& part, int64_t first_row, int64_t row_step) {
  const MatrixFormat& format = whole.format;
  const int64_t rows = part.shape.rows, columns = whole.columns;
  if (part.shape.columns != columns || !(part.shape.format == format)) {
    fail<ModelError>("write_rows: expected ", describe(whole), ", found ", describe(part.shape));
  }
  require<ModelError>(rows >= 1 && first_row >= 0 && row_step >= 1 && first_row + (rows - 1) * row_step < whole.rows,
                      "write_rows: ", rows, " rows from row ", first_row, " in steps of ", row_step, " do not fit in ",
                      whole.rows);
  if (format.quantized()) {
    expect("weight", part.weight, DType::u8, rows, columns * format.bits / 8);
    expect("scales", part.scales, format.dtype, rows, columns / format.group);
  } else {
    expect("weight", part.weight, format.dtype, rows, columns);
    expect_absent("scales", part.scales);
  }
  if (format.zeros) {
    expect("zeros", part.zeros, DType::u8, rows, columns / format.group);
  } else {
    expect_absent("zeros", part.zeros);
  }
  if (part.bias) expect("bias", part.bias, is_float(part.bias.dtype) ? part.bias.dtype : DType::f32, rows, 1);
}

}  // namespace turbo
