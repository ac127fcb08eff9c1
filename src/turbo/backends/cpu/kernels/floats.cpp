// Linear's products in fp32, which round no input.
#include "turbo/backends/cpu/kernels/entries.h"
#include "turbo/backends/cpu/kernels/slices.h"

namespace turbo::cpu::TURBO_KERNEL_ISA {
namespace {

struct Bf16 : Format {
  static constexpr int kUnitBytes = 4, kUnitSteps = 2;
  static constexpr int kAccumulators = Format::kAccumulators - 2;  // the pairs wait in registers too
  TURBO_INLINE Floats decode(const uint8_t* units, int step) const {
    const Words pair = load<Words>(units);
    return from_bits(step == 0 ? pair << 16 : pair & 0xffff0000);
  }
};

struct Fp8 : Format {
  static constexpr int kUnitBytes = 1;
  static constexpr bool kQuantized = true;
  Floats scale;

  TURBO_INLINE void begin_group(const PanelLayout& layout, const uint8_t* group, int row) {
    scale = load_scales(layout, group, row) * 0x1p8f;
  }

  TURBO_INLINE Floats decode(const uint8_t* units, int) const { return load_e4m3(units) * scale; }
};

template <int Bits>
struct Integers : Format {
  static constexpr int kUnitBytes = 4, kUnitSteps = 32 / Bits;
  static constexpr bool kQuantized = true;
  Floats scale;
  Floats offset;

  TURBO_INLINE void begin_group(const PanelLayout& layout, const uint8_t* group, int row) {
    scale = load_scales(layout, group, row);
    offset = -load_zeros<Bits>(layout, group, row) * scale;
  }

  TURBO_INLINE Floats decode(const uint8_t* units, int step) const {
    constexpr int kHalf = kUnitSteps / 2;
    const int field = step % kHalf * 2 + step / kHalf;
    return multiply_add(to_floats(load<Words>(units) >> (Bits * field) & ((1 << Bits) - 1)), scale, offset);
  }
};

void stage(const float* x, int64_t columns, uint8_t* inputs, int64_t slice_stride) {
  for_each_slice(columns, [&](int64_t index, int64_t first, int64_t count) {
    float* slice = reinterpret_cast<float*>(inputs + index * slice_stride);
    for (int64_t i = 0; i < count; i += kLanes) store(slice + i, load_some(x + first + i, count - i, 0));
  });
}

// Many tokens share the cost of decoding each weight: a tile's width of the slice is widened to fp32 for them all.
template <class Weights>
__attribute__((flatten)) void multiply_widened(Rows rows, Panels panels, Upcoming upcoming) {
  constexpr int64_t kPanelFloats = kSliceColumns * kPanelRows;
  alignas(64) float wide[kTilePanels * kPanelFloats];
  const auto* wide_bytes = reinterpret_cast<const uint8_t*>(wide);
  for (; panels.count > 0; panels.count -= kTilePanels) {
    for_each_step<Weights, kTilePanels>(panels, {{wide_bytes, 0, 0}, 1, 1}, [&](int64_t column, auto weights) {
      TURBO_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        store(wide + v / kPanelVectors * kPanelFloats + column * kPanelRows + v % kPanelVectors * kLanes, weights(v));
      }
    });
    multiply<F32>(rows, {wide_bytes, kPanelFloats * sizeof(float), kTilePanels, panels.columns, nullptr}, upcoming);
    rows.sums += kTilePanels * kPanelRows;
    panels.data += kTilePanels * panels.stride;
    upcoming.data += kTilePanels * upcoming.stride;
  }
}

// With more than `Direct` tokens, widening pays.
template <class Weights, int Direct>
void multiply_block(const LinearBlock& block, float* sums) {
  for_each_slice(block, [&](const uint8_t* inputs, const Panels& panels, const Upcoming& upcoming, bool resume) {
    const Rows rows{reinterpret_cast<const float*>(inputs), block.tokens, sums, kBlockRows, resume};
    if constexpr (Direct < kBlockTokens) {
      if (block.tokens > Direct) return multiply_widened<Weights>(rows, panels, upcoming);
    }
    multiply<Weights>(rows, panels, upcoming);
  });
}

template <class Weights, int Direct = kTileTokens<Weights>>
constexpr Product kProduct{InputRounding::none, kInputFloats * sizeof(float), stage, multiply_block<Weights, Direct>};

}  // namespace

void use_floats(Kernels& kernels) {
  // A 16-bit weight takes one instruction to decode, which AVX-512's tall tiles hide.
  constexpr int kDirect16 = kLanes == 16 ? kBlockTokens : kLanes == 8 ? 4 * kTileTokens<F32> : kTileTokens<F32>;
  kernels.f32 = kProduct<F32, kBlockTokens>;
  kernels.f16 = kProduct<F16, kDirect16>;
  kernels.bf16 = kProduct<Bf16, kDirect16>;
  kernels.fp8 = kProduct<Fp8>;
  if constexpr (kLanes == 4) {
    kernels.int8 = kProduct<Integers<8>>;
    kernels.int4 = kProduct<Integers<4>>;
  }
}

}  // namespace turbo::cpu::TURBO_KERNEL_ISA
