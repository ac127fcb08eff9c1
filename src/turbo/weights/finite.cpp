#include "turbo/weights/finite.h"

#include "turbo/core/error.h"

namespace turbo {
namespace {

template <class Bits>
bool no_exponent_is_full(const Tensor& tensor, Bits exponent) {
  Bits found = 0;
  for (int64_t r = 0; r < tensor.rows; ++r) {
    const Bits* row = tensor.row<Bits>(r);
    for (int64_t c = 0; c < tensor.columns; ++c) found |= static_cast<Bits>((row[c] & exponent) == exponent);
  }
  return found == 0;
}

}  // namespace

bool all_finite(const Tensor& tensor) {
  switch (tensor.dtype) {
    case DType::f32: return no_exponent_is_full<uint32_t>(tensor, 0x7f800000);
    case DType::f16: return no_exponent_is_full<uint16_t>(tensor, 0x7c00);
    case DType::bf16: return no_exponent_is_full<uint16_t>(tensor, 0x7f80);
    default: fail("all_finite: expected a float type, found ", tensor.dtype);
  }
}

}  // namespace turbo
