// The vector type that kernels are written over, and the only code that differs between instruction sets.
// It rests on the compiler's generic vectors, so the portable build gets SSE2 or NEON.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __AVX2__
#include <immintrin.h>
#endif

// For code whose vectors must stay in registers.
#define TURBO_INLINE inline __attribute__((always_inline))
#define TURBO_UNROLL _Pragma("GCC unroll 16")

namespace turbo::cpu::TURBO_KERNEL_ISA {

#ifdef __AVX2__
inline constexpr int kLanes = 8;
#else
inline constexpr int kLanes = 4;
#endif
inline constexpr int kAccumulators = 12;  // of 16 registers

inline constexpr float kInfinity = __builtin_inff();

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

template <class Vector = Floats>
TURBO_INLINE Vector load(const void* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

TURBO_INLINE void store(float* target, Floats vector) { std::memcpy(target, &vector, sizeof vector); }

TURBO_INLINE Floats broadcast(float value) { return value - Floats{}; }  // adding zero would lose the sign of -0
TURBO_INLINE Floats from_bits(Words bits) { return reinterpret_cast<Floats>(bits); }
TURBO_INLINE Words bits_of(Floats vector) { return reinterpret_cast<Words>(vector); }
TURBO_INLINE Floats to_floats(Words small) { return __builtin_convertvector(reinterpret_cast<Ints>(small), Floats); }

#ifdef __AVX2__

TURBO_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

TURBO_INLINE Words load_u8(const uint8_t* source) {
  return reinterpret_cast<Words>(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(source))));
}

TURBO_INLINE Words load_u16(const uint8_t* source) {
  return reinterpret_cast<Words>(_mm256_cvtepu16_epi32(load<__m128i>(source)));
}

TURBO_INLINE Floats load_f16(const uint8_t* source) { return _mm256_cvtph_ps(load<__m128i>(source)); }

#else

// Not fused: where the processor cannot, that would be a library call.
TURBO_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

TURBO_INLINE Words load_u8(const uint8_t* source) { return Words{source[0], source[1], source[2], source[3]}; }

TURBO_INLINE Words load_u16(const uint8_t* source) {
  using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(load<Halves>(source), Words);
}

TURBO_INLINE Floats load_f16(const uint8_t* source) {
  const Words half = load_u16(source);
  const Words exponent = half & 0x7c00;
  const Words rebiased = ((half & 0x7fff) << 13) + ((127 - 15) << 23);
  const Words subnormal = bits_of(to_floats(half & 0x3ff) * 0x1p-24f);
  const Words magnitude = exponent == 0 ? subnormal : exponent == 0x7c00 ? rebiased | 0x7f800000 : rebiased;
  return from_bits(magnitude | (half & 0x8000) << 16);
}

#endif

template <class T>
TURBO_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
TURBO_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

// These touch no more than `count` elements, so a loop's tail can take the same path as its body.
TURBO_INLINE Floats load_some(const float* source, int64_t count, float filler) {
  if (count >= kLanes) return load(source);
  Floats vector = broadcast(filler);
  for (int lane = 0; lane < count; ++lane) vector[lane] = source[lane];
  return vector;
}

TURBO_INLINE void store_some(float* target, int64_t count, Floats vector) {
  if (count >= kLanes) return store(target, vector);
  for (int lane = 0; lane < count; ++lane) target[lane] = vector[lane];
}

TURBO_INLINE Ints count_from(int first) {
  Ints lanes{};
  TURBO_UNROLL for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return lanes + first;
}

// Lanes First, First + 2, and so on, of the two vectors end to end.
template <int First>
TURBO_INLINE Floats every_other(Floats low, Floats high) {
  Floats picked{};
  TURBO_UNROLL for (int lane = 0; lane < kLanes / 2; ++lane) {
    picked[lane] = low[2 * lane + First];
    picked[lane + kLanes / 2] = high[2 * lane + First];
  }
  return picked;
}

TURBO_INLINE float sum_of_lanes(Floats vector) {
  float sum = vector[0];
  TURBO_UNROLL for (int lane = 1; lane < kLanes; ++lane) sum += vector[lane];
  return sum;
}

TURBO_INLINE float largest_lane(Floats vector) {
  float largest = vector[0];
  TURBO_UNROLL for (int lane = 1; lane < kLanes; ++lane) largest = larger<float>(largest, vector[lane]);
  return largest;
}

// exp(x) for x <= 0, within two units in the last place. It is 0 where it would be subnormal, and NaN for NaN.
TURBO_INLINE Floats exp_negative(Floats x) {
  // x = n ln 2 + r. Adding kRound leaves n in the low bits, and ln 2 is split so that n times its head is exact.
  constexpr float kRound = 0x1.8p23f;
  const Floats rounded = multiply_add(x, broadcast(1.44269504f), broadcast(kRound));
  const Floats n = rounded - kRound;
  const Floats r = multiply_add(n, broadcast(-0x1.7f7d1cp-20f), multiply_add(n, broadcast(-0x1.62e4p-1f), x));
  constexpr float kTaylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
  Floats series = broadcast(1.f / 5040);
  TURBO_UNROLL for (float coefficient : kTaylor) series = multiply_add(series, r, broadcast(coefficient));
  const Floats power_of_two = from_bits((bits_of(rounded) + 127) << 23);
  return x < -87.f ? Floats{} : series * power_of_two;
}

}  // namespace turbo::cpu::TURBO_KERNEL_ISA
