#include "turbo/core/dtype.h"

#include <algorithm>
#include <cstring>

#include "turbo/core/error.h"

namespace turbo {
namespace {

template <class To, class From>
To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof(To));
  return to;
}

constexpr uint32_t kInfinity = 0x7f800000;
constexpr uint32_t kExponentShift = (127 - 15) << 23;  // between fp32's bias and fp16's

}  // namespace

std::ostream& operator<<(std::ostream& out, DType dtype) {
  constexpr const char* kNames[] = {"float32", "float16", "bfloat16", "int32", "uint16", "uint8"};
  return out << kNames[static_cast<int>(dtype)];
}

float f16_to_f32(uint16_t bits) {
  const uint32_t sign = uint32_t{bits & 0x8000u} << 16, magnitude = bits & 0x7fffu;
  if (magnitude >= 0x7c00) return bit_cast<float>(sign | kInfinity | magnitude << 13);
  if (magnitude >= 0x0400) return bit_cast<float>(sign | ((magnitude << 13) + kExponentShift));
  return bit_cast<float>(sign | bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f));
}

float bf16_to_f32(uint16_t bits) { return bit_cast<float>(uint32_t{bits} << 16); }

uint16_t f32_to_f16(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value), sign = bits >> 16 & 0x8000, magnitude = bits & 0x7fffffff;
  if (magnitude > kInfinity) return static_cast<uint16_t>(sign | 0x7e00);
  if (magnitude < bit_cast<uint32_t>(0x1p-14f)) {
    // Beside 0.5, fp32's last place is fp16's subnormal step, so the addition does the rounding.
    return static_cast<uint16_t>(sign | (bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) & 0x7ff));
  }
  const uint32_t rounded = (magnitude - kExponentShift + 0xfff + (magnitude >> 13 & 1)) >> 13;
  return static_cast<uint16_t>(sign | std::min(rounded, 0x7c00u));
}

uint16_t f32_to_bf16(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  if ((bits & 0x7fffffff) > kInfinity) return static_cast<uint16_t>(bits >> 16 | 0x40);
  return static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

void widen(const void* source, DType dtype, float* target, int64_t count) {
  const auto* halves = static_cast<const uint16_t*>(source);
  switch (dtype) {
    case DType::f32: std::copy_n(static_cast<const float*>(source), count, target); break;
    case DType::f16: std::transform(halves, halves + count, target, f16_to_f32); break;
    case DType::bf16: std::transform(halves, halves + count, target, bf16_to_f32); break;
    default: fail("widen: expected a float type, found ", dtype);
  }
}

void narrow(const float* source, void* target, DType dtype, int64_t count) {
  auto* halves = static_cast<uint16_t*>(target);
  switch (dtype) {
    case DType::f32: std::copy_n(source, count, static_cast<float*>(target)); break;
    case DType::f16: std::transform(source, source + count, halves, f32_to_f16); break;
    case DType::bf16: std::transform(source, source + count, halves, f32_to_bf16); break;
    default: fail("narrow: expected a float type, found ", dtype);
  }
}

}  // namespace turbo
