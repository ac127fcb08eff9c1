#include "turbo/backends/cpu/kernels/entries.h"
#include "turbo/backends/cpu/kernels/functions.h"

namespace turbo::cpu::TURBO_KERNEL_ISA {

float largest(const float* x, int64_t count) {
  Floats peaks = broadcast(-kInfinity);
  for (int64_t i = 0; i < count; i += kLanes) peaks = larger(load_some(x + i, count - i, -kInfinity), peaks);
  return largest_lane(peaks);
}

double sum_exp(const float* x, int64_t count, float largest) {
  constexpr int64_t kRun = 16 * kLanes;  // a long sum in fp32 would lose the many small terms
  double total = 0;
  for (int64_t first = 0; first < count; first += kRun) {
    Floats sums{};
    for (int64_t i = first; i < smaller(first + kRun, count); i += kLanes) {
      const Floats nan_unless_finite = load_some(x + i, count - i, 0) * 0;
      sums += exp_negative(load_some(x + i, count - i, -kInfinity) - largest) + nan_unless_finite;
    }
    total += sum_of_lanes(sums);
  }
  return total;
}

void weigh(float* x, int64_t count, float largest, float temperature) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats logits = load_some(x + i, count - i, largest);
    // A penalty can make the largest infinite.
    const Floats gaps = logits == largest ? Floats{} : logits - largest;
    store_some(x + i, count - i, exp_negative(gaps / temperature));
  }
}

}  // namespace turbo::cpu::TURBO_KERNEL_ISA
