// How a cache of 8 or 4 bits rounds a key or a value. Every back end does so to the bit.
//
// A head is rounded to fp16, rotated, and quantised in groups of kKvGroup dimensions. Keys have a few channels that are
// far larger than the rest, and the rotation spreads those out. Queries are rotated too, which leaves the scores as
// they were, and attention's output is rotated back.
#pragma once

#include <cmath>
#include <cstdint>

#include "turbo/core/math.h"
#include "turbo/ops/kv_layout.h"

namespace turbo {

// The orthonormal Walsh-Hadamard transform of each `span` dimensions, which is its own inverse. It is computed in fp32:
// sums and differences at distance 1, then 2 and so on, and last the factor.
struct HeadRotation {
  explicit HeadRotation(int head_dim) : span(head_dim & -head_dim), factor(1 / std::sqrt(static_cast<float>(span))) {}

  int span;  // the largest power of two that divides head_dim
  float factor;
};

void rotate_head(float* head, int head_dim);

// A code stands for (code / middle - 1) * scale, where middle is 2^(bits - 1).
//
// A group's numbers first become integers, with the one of largest magnitude at -kKvPeak, so that no sum depends on its
// order. Each of kKvTrials trials rounds those with a step of its own, and fits the scale by least squares. The closest
// fit wins, or the first of equals. A group that is not finite, or whose scale fp16 cannot hold, gets a scale of NaN.
inline constexpr int kKvPeak = 1 << 14;
inline constexpr int kKvTrials = 4;

// code - middle. The trials put the peak 128 to 125.75 steps from zero with 8 bits, and 7.25 to 8.75 with 4.
TURBO_HOST_DEVICE constexpr int kv_level(int integer, int trial, int bits) {
  constexpr int kStep = 4 * kKvPeak;
  const int middle = 1 << (bits - 1), quarter_steps = bits == 8 ? 512 - 3 * trial : 29 + 2 * trial;
  const int lifted = integer * quarter_steps + middle * kStep + kStep / 2, most = 2 * middle * kStep - 1;
  return (lifted < 0 ? 0 : lifted > most ? most : lifted) / kStep - middle;
}

// Filled up to whole groups, with what stands for zero.
struct QuantizedHead {
  uint8_t codes[kMaxHeadDim];
  uint16_t scales[kMaxHeadDim / kKvGroup];  // fp16
};

// `head` is not yet rotated.
QuantizedHead quantize_head(const float* head, int head_dim, int bits);

// [head_dim], still rotated.
void dequantize_head(const QuantizedHead& quantized, int head_dim, int bits, float* head);

}  // namespace turbo
