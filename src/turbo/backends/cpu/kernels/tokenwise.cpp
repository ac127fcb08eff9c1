#include "turbo/backends/cpu/kernels/entries.h"
#include "turbo/backends/cpu/kernels/functions.h"

namespace turbo::cpu::TURBO_KERNEL_ISA {

void normalize(const float* x, const float* weight, int64_t count, float epsilon, float* out) {
  constexpr int kChains = 16;  // independent sums, which the compiler can vectorise
  double squares[kChains] = {}, total = 0;
  int64_t i = 0;
  for (; i + kChains <= count; i += kChains) {
    for (int chain = 0; chain < kChains; ++chain) squares[chain] += double{x[i + chain]} * x[i + chain];
  }
  for (; i < count; ++i) total += double{x[i]} * x[i];
  for (const double sum : squares) total += sum;
  const auto factor = static_cast<float>(1 / __builtin_sqrt(total / count + epsilon));
  for (i = 0; i < count; i += kLanes) {
    store_some(out + i, count - i, load_some(weight + i, count - i, 0) * (load_some(x + i, count - i, 0) * factor));
  }
}

void turn(const float* cos, const float* sin, int64_t pairs, float* head) {
  for (int64_t i = 0; i < pairs; i += kLanes) {
    const Floats a = load_some(head + i, pairs - i, 0), b = load_some(head + pairs + i, pairs - i, 0);
    const Floats c = load_some(cos + i, pairs - i, 0), s = load_some(sin + i, pairs - i, 0);
    store_some(head + i, pairs - i, a * c - b * s);
    store_some(head + pairs + i, pairs - i, b * c + a * s);
  }
}

void cache_f16(const float* key, const float* value, int head_dim, int offset, uint16_t* tiles) {
  const int dim = (head_dim + kPanelRows - 1) / kPanelRows * kPanelRows;
  uint16_t* keys = tiles + offset / kPanelRows * dim * kPanelRows + offset % kPanelRows;
  uint16_t* values = tiles + kPageTokens * dim + offset * kPanelRows;
  for (int i = 0; i < dim; i += kLanes) {
    const int left = larger(head_dim - i, 0);
    uint16_t halves[kLanes];
    store_f16(halves, load_some(key + i, left, 0));
    TURBO_UNROLL for (int lane = 0; lane < kLanes; ++lane) keys[(i + lane) * kPanelRows] = halves[lane];
    store_f16(values + i / kPanelRows * kPageTokens * kPanelRows + i % kPanelRows, load_some(value + i, left, 0));
  }
}

void sigmoid_gate(const float* gate, float* x, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store_some(x + i, count - i, load_some(x + i, count - i, 0) * sigmoid(load_some(gate + i, count - i, 0)));
  }
}

}  // namespace turbo::cpu::TURBO_KERNEL_ISA
