// Element types, and portable conversions for the two 16-bit floats.
#pragma once

#include <cstdint>
#include <iosfwd>

namespace turbo {

enum class DType : uint8_t { f32, f16, bf16, i32, u16, u8 };

constexpr int64_t size_of(DType dtype) {
  return dtype == DType::f32 || dtype == DType::i32 ? 4 : dtype == DType::u8 ? 1 : 2;
}

constexpr bool is_float(DType dtype) { return dtype == DType::f32 || dtype == DType::f16 || dtype == DType::bf16; }

// Prints NumPy's name for it.
std::ostream& operator<<(std::ostream& out, DType dtype);

// Narrowing rounds to the nearest even value, and overflows to infinity.
float f16_to_f32(uint16_t bits);
float bf16_to_f32(uint16_t bits);
uint16_t f32_to_f16(float value);
uint16_t f32_to_bf16(float value);

// `count` elements of a float type, to and from fp32.
void widen(const void* source, DType dtype, float* target, int64_t count);
void narrow(const float* source, void* target, DType dtype, int64_t count);

}  // namespace turbo
