#include "turbo/core/tensor.h"

#include "turbo/core/error.h"

namespace turbo {

Tensor Tensor::host(const void* data, DType dtype, int64_t rows, int64_t columns) {
  return {const_cast<void*>(data), dtype, rows, columns, columns, {}};
}

Tensor Tensor::slice_rows(int64_t first, int64_t count) const {
  require(first >= 0 && count >= 0 && first + count <= rows, "rows ", first, " to ", first + count, " are outside ",
          *this);
  return {row<void>(first), dtype, count, columns, stride, buffer};
}

Tensor Tensor::slice_columns(int64_t first, int64_t count) const {
  require(first >= 0 && count >= 0 && first + count <= columns, "columns ", first, " to ", first + count,
          " are outside ", *this);
  return {as<char>() + first * size_of(dtype), dtype, rows, count, stride, buffer};
}

Tensor Tensor::view(DType as_dtype, int64_t as_rows, int64_t as_columns) const {
  const Tensor result{data, as_dtype, as_rows, as_columns, as_columns, buffer};
  require(contiguous() && as_rows >= 0 && as_columns >= 0 && result.bytes() <= bytes(), "cannot view ", *this, " as ",
          result);
  return result;
}

std::ostream& operator<<(std::ostream& out, const Tensor& tensor) {
  return out << '[' << tensor.rows << ", " << tensor.columns << "] " << tensor.dtype;
}

}  // namespace turbo
