// The vector type that kernels are written over, and the only code that differs between instruction sets.
// It rests on the compiler's generic vectors, so the portable build gets SSE2 or NEON.
#pragma once

#include <cstdint>
#include <cstring>

#include "turbo/core/dtype.h"

#ifdef __AVX2__
// gcc 12 takes the operands that its own intrinsics leave undefined for mistakes.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

// For code whose vectors must stay in registers.
#define TURBO_INLINE inline __attribute__((always_inline))
#define TURBO_UNROLL _Pragma("GCC unroll 16")

namespace turbo::cpu::TURBO_KERNEL_ISA {

#if defined(__AVX512F__)
inline constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
inline constexpr int kLanes = 8, kRegisters = 16;
#else
inline constexpr int kLanes = 4, kRegisters = 16;
#endif

inline constexpr float kInfinity = __builtin_inff();

template <class Element, int Count = kLanes>
struct VectorOf {
  typedef Element Type __attribute__((vector_size(Count * sizeof(Element))));
};

using Floats = VectorOf<float>::Type;
using Ints = VectorOf<int32_t>::Type;
using Words = VectorOf<uint32_t>::Type;

template <class Vector = Floats>
TURBO_INLINE Vector load(const void* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

template <class Vector>
TURBO_INLINE void store(void* target, Vector vector) {
  std::memcpy(target, &vector, sizeof vector);
}

TURBO_INLINE Floats broadcast(float value) { return value - Floats{}; }  // adding zero would lose the sign of -0
TURBO_INLINE Floats from_bits(Words bits) { return reinterpret_cast<Floats>(bits); }
TURBO_INLINE Words bits_of(Floats vector) { return reinterpret_cast<Words>(vector); }
TURBO_INLINE Floats to_floats(Words small) { return __builtin_convertvector(reinterpret_cast<Ints>(small), Floats); }

TURBO_INLINE Ints count_from(int first) {
  Ints lanes{};
  TURBO_UNROLL for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return lanes + first;
}

// Each instruction set has these:
//   load_u8, load_u16, load_f16   widen kLanes numbers
//   load_e4m3                     likewise, and gives 2^-8 of each: its bits are moved into an fp16 number's
//   store_f16                     narrows kLanes numbers
//   load_some, store_some         touch no more than `count` elements, so a loop's tail can take its body's path
//   every_other<First>            lanes First, First + 2, and so on, of two vectors end to end
//   swap_lanes<Distance>          lane i ^ Distance in each lane i
// Those that multiply integers also have:
//   nearest                       rounds to even
//   store_as<Integer>             narrows kLanes integers that fit
//   multiply_bytes                in each 16 bits, the sum of two products of an unsigned byte and a signed one
//   multiply_halves               in each lane, the sum of two products of signed 16-bit integers

#if defined(__AVX512F__)

TURBO_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

TURBO_INLINE Words load_u8(const uint8_t* source) { return Words(_mm512_cvtepu8_epi32(load<__m128i>(source))); }
TURBO_INLINE Words load_u16(const uint8_t* source) { return Words(_mm512_cvtepu16_epi32(load<__m256i>(source))); }
TURBO_INLINE Floats load_f16(const uint8_t* source) { return _mm512_cvtph_ps(load<__m256i>(source)); }

TURBO_INLINE Floats load_e4m3(const uint8_t* source) {
  const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load<__m128i>(source)), 7);
  return _mm512_cvtph_ps(shifted & _mm256_set1_epi16(~0x4000));
}

TURBO_INLINE void store_f16(uint16_t* target, Floats vector) {
  store(target, _mm512_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT));
}

TURBO_INLINE Floats load_some(const float* source, int64_t count, float filler) {
  return count >= kLanes ? load(source) : Floats(_mm512_mask_loadu_ps(broadcast(filler), (1 << count) - 1, source));
}

TURBO_INLINE void store_some(float* target, int64_t count, Floats vector) {
  count >= kLanes ? store(target, vector) : _mm512_mask_storeu_ps(target, (1 << count) - 1, vector);
}

template <int First>
TURBO_INLINE Floats every_other(Floats low, Floats high) {
  return _mm512_permutex2var_ps(low, __m512i(2 * count_from(0) + First), high);
}

template <int Distance>
TURBO_INLINE Floats swap_lanes(Floats vector) {
  return _mm512_permutexvar_ps(__m512i(count_from(0) ^ Distance), vector);
}

TURBO_INLINE Words nearest(Floats vector) { return Words(_mm512_cvtps_epi32(vector)); }

template <class Integer>
TURBO_INLINE void store_as(Integer* target, Words integers) {
  if constexpr (sizeof(Integer) == 1) {
    store(target, _mm512_cvtepi32_epi8(__m512i(integers)));
  } else {
    store(target, _mm512_cvtepi32_epi16(__m512i(integers)));
  }
}

TURBO_INLINE Words multiply_bytes(Words a, Words b) { return Words(_mm512_maddubs_epi16(__m512i(a), __m512i(b))); }
TURBO_INLINE Words multiply_halves(Words a, Words b) { return Words(_mm512_madd_epi16(__m512i(a), __m512i(b))); }

#elif defined(__AVX2__)

TURBO_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

TURBO_INLINE __m128i load_8_bytes(const uint8_t* source) {
  return _mm_loadl_epi64(reinterpret_cast<const __m128i*>(source));
}

TURBO_INLINE Words load_u8(const uint8_t* source) { return Words(_mm256_cvtepu8_epi32(load_8_bytes(source))); }
TURBO_INLINE Words load_u16(const uint8_t* source) { return Words(_mm256_cvtepu16_epi32(load<__m128i>(source))); }
TURBO_INLINE Floats load_f16(const uint8_t* source) { return _mm256_cvtph_ps(load<__m128i>(source)); }

TURBO_INLINE Floats load_e4m3(const uint8_t* source) {
  return _mm256_cvtph_ps(_mm_slli_epi16(_mm_cvtepi8_epi16(load_8_bytes(source)), 7) & _mm_set1_epi16(~0x4000));
}

TURBO_INLINE void store_f16(uint16_t* target, Floats vector) {
  store(target, _mm256_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT));
}

TURBO_INLINE Floats load_some(const float* source, int64_t count, float filler) {
  if (count >= kLanes) return load(source);
  const Ints inside = count_from(0) < static_cast<int>(count);
  return inside ? Floats(_mm256_maskload_ps(source, __m256i(inside))) : broadcast(filler);
}

TURBO_INLINE void store_some(float* target, int64_t count, Floats vector) {
  if (count >= kLanes) return store(target, vector);
  _mm256_maskstore_ps(target, __m256i(count_from(0) < static_cast<int>(count)), vector);
}

template <int First>
TURBO_INLINE Floats every_other(Floats low, Floats high) {
  const __m256 by_halves = _mm256_shuffle_ps(low, high, First == 0 ? 0b10'00'10'00 : 0b11'01'11'01);
  return Floats(_mm256_permute4x64_pd(__m256d(by_halves), 0b11'01'10'00));
}

template <int Distance>
TURBO_INLINE Floats swap_lanes(Floats vector) {
  return _mm256_permutevar8x32_ps(vector, __m256i(count_from(0) ^ Distance));
}

TURBO_INLINE Words nearest(Floats vector) { return Words(_mm256_cvtps_epi32(vector)); }

template <class Integer>
TURBO_INLINE void store_as(Integer* target, Words integers) {
  const __m256i wide = __m256i(integers);
  const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
  if constexpr (sizeof(Integer) == 1) {
    store(target, _mm_cvtsi128_si64(_mm_packs_epi16(halves, halves)));
  } else {
    store(target, halves);
  }
}

TURBO_INLINE Words multiply_bytes(Words a, Words b) { return Words(_mm256_maddubs_epi16(__m256i(a), __m256i(b))); }
TURBO_INLINE Words multiply_halves(Words a, Words b) { return Words(_mm256_madd_epi16(__m256i(a), __m256i(b))); }

#else

// Not fused: where the processor cannot, that would be a library call.
TURBO_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

TURBO_INLINE Words load_u8(const uint8_t* source) { return Words{source[0], source[1], source[2], source[3]}; }

TURBO_INLINE Words load_u16(const uint8_t* source) {
  return __builtin_convertvector(load<VectorOf<uint16_t>::Type>(source), Words);
}

// It makes no fp32 subnormal, which would cost a hundred cycles.
TURBO_INLINE Floats from_f16(Words half) {
  const Words exponent = half & 0x7c00;
  const Words rebiased = ((half & 0x7fff) << 13) + ((127 - 15) << 23);
  const Words subnormal = bits_of(to_floats(half & 0x3ff) * 0x1p-24f);
  const Words magnitude = exponent == 0 ? subnormal : exponent == 0x7c00 ? rebiased | 0x7f800000 : rebiased;
  return from_bits(magnitude | (half & 0x8000) << 16);
}

TURBO_INLINE Floats load_f16(const uint8_t* source) { return from_f16(load_u16(source)); }

TURBO_INLINE Floats load_e4m3(const uint8_t* source) {
  const Words codes = load_u8(source);
  return from_f16((codes & 0x80) << 8 | (codes & 0x7f) << 7);
}

TURBO_INLINE void store_f16(uint16_t* target, Floats vector) {
  for (int lane = 0; lane < kLanes; ++lane) target[lane] = f32_to_f16(vector[lane]);
}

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

template <int First>
TURBO_INLINE Floats every_other(Floats low, Floats high) {
  return Floats{low[First], low[First + 2], high[First], high[First + 2]};
}

template <int Distance>
TURBO_INLINE Floats swap_lanes(Floats vector) {
  return Floats{vector[Distance], vector[1 ^ Distance], vector[2 ^ Distance], vector[3 ^ Distance]};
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

// Combines all the lanes, as a tree, and leaves the result in each.
template <int Distance = kLanes / 2, class Combine>
TURBO_INLINE Floats fold_lanes(Floats vector, Combine combine) {
  vector = combine(vector, swap_lanes<Distance>(vector));
  if constexpr (Distance > 1) vector = fold_lanes<Distance / 2>(vector, combine);
  return vector;
}

TURBO_INLINE float sum_of_lanes(Floats vector) {
  return fold_lanes(vector, [](Floats a, Floats b) { return a + b; })[0];
}

TURBO_INLINE float largest_lane(Floats vector) {
  return fold_lanes(vector, [](Floats a, Floats b) { return larger(a, b); })[0];
}

}  // namespace turbo::cpu::TURBO_KERNEL_ISA
