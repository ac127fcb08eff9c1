// Weight matrices: the one form in which they are stored and handed over, and the opaque form that a back end keeps.
#pragma once

#include <cstdint>

#include "turbo/core/allocator.h"

namespace turbo {

// Dense, or quantised in groups along a row: weight = (integer - zero) * scale, or an FP8 number * scale.
struct MatrixFormat {
  DType dtype = DType::f16;  // of dense weights, or of the scales: f32, f16 or bf16
  int bits = 0;              // 0 for dense, 4 or 8
  int group = 0;             // 32, 64 or 128, and a divisor of the columns
  bool zeros = false;        // without them, every zero is 2^(bits - 1)
  bool fp8 = false;          // 8 bits and no zeros: each byte is an e4m3 number, other than the two NaNs

  bool quantized() const { return bits != 0; }
  bool operator==(const MatrixFormat& other) const {
    return dtype == other.dtype && bits == other.bits && group == other.group && zeros == other.zeros &&
           fp8 == other.fp8;
  }
};

// A sign, 4 bits of exponent with a bias of 7, and 3 of fraction. There is no infinity.
constexpr float e4m3_to_f32(uint8_t code) {
  const int exponent = code >> 3 & 15, fraction = code & 7;
  const int steps = exponent == 0 ? fraction : (8 + fraction) << (exponent - 1);
  return (code & 0x80 ? -0x1p-9f : 0x1p-9f) * static_cast<float>(steps);
}

// How a back end rounds the inputs of a product beyond its activation type: to nearest even, and each token by itself.
// For integers, each kInputGroup columns share a step, which makes their largest magnitude the largest integer.
enum class InputRounding { none, bf16, int16, int8 };
inline constexpr int kInputGroup = 32;

struct MatrixShape {
  int64_t rows = 0;     // outputs: any number
  int64_t columns = 0;  // inputs: a multiple of 8
  MatrixFormat format;
};

// Some rows of a matrix, in plain host memory. The views may be strided.
struct HostMatrix {
  MatrixShape shape;
  Tensor weight;  // [rows, columns] dtype, or [rows, columns * bits / 8] u8 with the even column in the low nibble
  Tensor scales;  // [rows, columns / group] dtype
  Tensor zeros;   // [rows, columns / group] u8
  Tensor bias;    // [rows, 1] of any float type; absent means 0
};

// A matrix and its bias, in a layout that only the back end which made it knows.
struct Matrix {
  MatrixShape shape;
  Buffer storage;  // [1, matrix_bytes] u8
};

}  // namespace turbo
