#include "turbo/ops/kv_quantize.h"

#include <algorithm>

namespace turbo {
namespace {

constexpr uint16_t kHalfNan = 0x7e00;

// The number of largest magnitude, and of two such the negative one; NaN if there is one.
float peak_of(const float* group) {
  float peak = 0;
  for (int i = 0; i < kKvGroup; ++i) {
    if (std::isnan(group[i])) return group[i];
    if (std::abs(group[i]) > std::abs(peak) || group[i] == -std::abs(peak)) peak = group[i];
  }
  return peak;
}

// Returns the scale.
uint16_t quantize_group(const float* group, int bits, uint8_t* codes) {
  const int middle = 1 << (bits - 1);
  const float peak = peak_of(group);
  if (peak == 0 || !std::isfinite(peak)) {
    std::fill_n(codes, kKvGroup, middle);
    return peak == 0 ? 0 : kHalfNan;
  }
  const float to_integer = -kKvPeak / peak;
  int integers[kKvGroup];
  for (int i = 0; i < kKvGroup; ++i) integers[i] = static_cast<int>(std::rint(group[i] * to_integer));

  int best_trial = 0;
  float best_step = 0, best_fit = 0;
  for (int trial = 0; trial < kKvTrials; ++trial) {
    int products = 0, squares = 0;
    for (const int integer : integers) {
      const int level = kv_level(integer, trial, bits);
      products += integer * level;
      squares += level * level;
    }
    // The squared error is the integers' sum of squares less the fit.
    const float step = static_cast<float>(products) / squares, fit = step * products;
    if (fit <= best_fit) continue;
    best_trial = trial;
    best_step = step;
    best_fit = fit;
  }
  for (int i = 0; i < kKvGroup; ++i) codes[i] = kv_level(integers[i], best_trial, bits) + middle;
  const uint16_t scale = f32_to_f16(best_step * peak * (-static_cast<float>(middle) / kKvPeak));
  return std::isfinite(f16_to_f32(scale)) ? scale : kHalfNan;
}

}  // namespace

void rotate_head(float* head, int head_dim) {
  const HeadRotation rotation(head_dim);
  for (int distance = 1; distance < rotation.span; distance *= 2) {
    for (int first = 0; first < head_dim; first += 2 * distance) {
      for (int i = first; i < first + distance; ++i) {
        const float low = head[i], high = head[i + distance];
        head[i] = low + high;
        head[i + distance] = low - high;
      }
    }
  }
  for (int i = 0; i < head_dim; ++i) head[i] *= rotation.factor;
}

QuantizedHead quantize_head(const float* head, int head_dim, int bits) {
  float rotated[kMaxHeadDim] = {};
  for (int i = 0; i < head_dim; ++i) rotated[i] = f16_to_f32(f32_to_f16(head[i]));
  rotate_head(rotated, head_dim);
  QuantizedHead quantized{};
  for (int first = 0; first < head_dim; first += kKvGroup) {
    quantized.scales[first / kKvGroup] = quantize_group(rotated + first, bits, quantized.codes + first);
  }
  return quantized;
}

void dequantize_head(const QuantizedHead& quantized, int head_dim, int bits, float* head) {
  const float middle = 1 << (bits - 1);
  for (int first = 0; first < head_dim; first += kKvGroup) {
    const float scale = f16_to_f32(quantized.scales[first / kKvGroup]);
    for (int i = first; i < std::min(first + kKvGroup, head_dim); ++i) {
      head[i] = (quantized.codes[i] / middle - 1) * scale;
    }
  }
}

}  // namespace turbo
