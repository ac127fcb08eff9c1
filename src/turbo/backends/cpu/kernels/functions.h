// The exponential, and the activation functions that rest on it.
#pragma once

#include "turbo/backends/cpu/kernels/vector.h"

namespace turbo::cpu::TURBO_KERNEL_ISA {

// The coefficients start with the highest power's.
template <int Count>
TURBO_INLINE Floats polynomial(Floats x, const float (&coefficients)[Count]) {
  Floats sum = broadcast(coefficients[0]);
  TURBO_UNROLL for (int i = 1; i < Count; ++i) sum = multiply_add(sum, x, broadcast(coefficients[i]));
  return sum;
}

// exp(x) for x <= 0, within two units in the last place. It is 0 where it would be subnormal, and NaN for NaN.
TURBO_INLINE Floats exp_negative(Floats x) {
  // x = n ln 2 + r. Adding kRound leaves n in the low bits, and ln 2 is split so that n times its head is exact.
  constexpr float kRound = 0x1.8p23f;
  const Floats rounded = multiply_add(x, broadcast(1.44269504f), broadcast(kRound));
  const Floats n = rounded - kRound;
  const Floats r = multiply_add(n, broadcast(-0x1.7f7d1cp-20f), multiply_add(n, broadcast(-0x1.62e4p-1f), x));
  const Floats series = polynomial(r, {1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f});
  const Floats power_of_two = from_bits((bits_of(rounded) + 127) << 23);
  return x < -87.f ? Floats{} : series * power_of_two;
}

TURBO_INLINE Floats magnitude(Floats x) { return from_bits(bits_of(x) & 0x7fffffff); }

TURBO_INLINE Floats sigmoid(Floats x) {
  const Floats small = exp_negative(-magnitude(x));
  return (x < 0 ? small : broadcast(1)) / (1 + small);
}

TURBO_INLINE Floats silu(Floats x) { return x * sigmoid(x); }

// The normal distribution's tail is exp(-x^2 / 2) t P(t), where t = 1 / (1 + |x| / 4). P is a least-squares fit, which
// is within five units in the last place as far out as the exponential is not 0.
TURBO_INLINE Floats gelu(Floats x) {
  const Floats t = 1 / multiply_add(magnitude(x), broadcast(0.25f), broadcast(1));
  const Floats tail = exp_negative(-0.5f * x * x) * t *
                      polynomial(t, {0.02484845f, -0.149109855f, 0.289634466f, -0.199695677f, 0.198481038f,
                                     0.0339256972f, 0.103594191f, 0.0985236391f, 0.0997979566f});
  return x * (x < 0 ? tail : 1 - tail);
}

// (1 + tanh(u)) / 2 = sigmoid(2 u)
TURBO_INLINE Floats gelu_tanh(Floats x) {
  constexpr double kSlope = 2 * 0.7978845608028654;
  return x * sigmoid(x * multiply_add(x * x, broadcast(kSlope * 0.044715), broadcast(kSlope)));
}

}  // namespace turbo::cpu::TURBO_KERNEL_ISA
