// Linear's product with AVX-512 BF16, which takes two columns a step once the inputs are rounded to bf16.
#include "turbo/backends/cpu/kernels/entries.h"
#include "turbo/backends/cpu/kernels/slices.h"

namespace turbo::cpu::TURBO_KERNEL_ISA {
namespace {

// Each lane of its weights and inputs holds the bits of two numbers.
struct Pairs : Format {
  static constexpr int kUnitBytes = 4, kStepColumns = 2, kInputStride = kInputFloats - kSliceColumns / 2;
  TURBO_INLINE Floats decode(const uint8_t* units, int) const { return load(units); }
  static TURBO_INLINE Floats step(Floats inputs, Floats weights, Floats sums) {
    return _mm512_dpbf16_ps(sums, __m512bh(inputs), __m512bh(weights));
  }
};

void stage(const float* x, int64_t columns, uint8_t* inputs, int64_t slice_stride) {
  for_each_slice(columns, [&](int64_t index, int64_t first, int64_t count) {
    for (int64_t i = 0; i < count; i += kLanes) {
      store(inputs + index * slice_stride + 2 * i, _mm512_cvtneps_pbh(load_some(x + first + i, count - i, 0)));
    }
  });
}

void multiply_block(const LinearBlock& block, float* sums) {
  for_each_slice(block, [&](const uint8_t* inputs, const Panels& panels, const Upcoming& upcoming, bool resume) {
    multiply<Pairs>({reinterpret_cast<const float*>(inputs), block.tokens, sums, kBlockRows, resume}, panels, upcoming);
  });
}

}  // namespace

void use_bf16(Kernels& kernels) {
  kernels.bf16 = {InputRounding::bf16, Pairs::kInputStride * sizeof(float), stage, multiply_block};
}

}  // namespace turbo::cpu::TURBO_KERNEL_ISA
