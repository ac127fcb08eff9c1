// Linear's products in integers. Inputs are rounded to twice the weights' bits, so a unit of weights falls apart into
// two operands with a mask and a shift. A group's sum is exact, and each output adds its groups in order, in a lane of
// its own: no tile, and no instruction set, changes a bit of it.
#include "turbo/backends/cpu/kernels/entries.h"
#include "turbo/backends/cpu/kernels/slices.h"

namespace turbo::cpu::TURBO_KERNEL_ISA {
namespace {

constexpr int kGroupVectors = kInputGroup / kLanes;
constexpr int kSliceGroups = kSliceColumns / kInputGroup;
// Half of the registers hold sums: unpacking, and multiplying without VNNI, take more of the rest than floats do.
constexpr int kIntegerTokens = kRegisters / 2 / kTileVectors;

template <class Integer>
struct InputGroup {
  static constexpr int kBits = 4 * sizeof(Integer);  // of the weights that it meets
  static constexpr float kMiddle = 1 << (kBits - 1);
  static constexpr int kUnits = kInputGroup * kBits / 32;

  Integer integers[kInputGroup];
  float step;
  float offset;  // -kMiddle * the sum of the integers: what a zero point of kMiddle adds to a product
};

template <class Integer>
TURBO_INLINE void round_group(const float* x, InputGroup<Integer>& group) {
  constexpr float kLargest = (1 << (8 * sizeof(Integer) - 1)) - 1;
  constexpr float kLeastPeak = 1e-30f;  // whose inverse is finite
  // As integers, magnitudes compare with NaN on top. The step then carries it into every output.
  const auto higher = [](Floats a, Floats b) { return from_bits(larger(bits_of(a), bits_of(b))); };
  Floats peaks{}, sums{};
  TURBO_UNROLL for (int v = 0; v < kGroupVectors; ++v) {
    peaks = higher(peaks, from_bits(load<Words>(x + v * kLanes) & 0x7fffffff));
  }
  const float peak = fold_lanes(peaks, higher)[0], inverse = peak < kLeastPeak ? 0 : kLargest / peak;
  TURBO_UNROLL for (int v = 0; v < kGroupVectors; ++v) {
    const Words integers = nearest(load(x + v * kLanes) * inverse);
    store_as(group.integers + v * kLanes, integers);
    sums += to_floats(integers);
  }
  group.step = peak * (1 / kLargest);
  group.offset = -group.kMiddle * sum_of_lanes(sums);
}

template <class Integer>
void stage(const float* x, int64_t columns, uint8_t* inputs, int64_t slice_stride) {
  for_each_slice(columns, [&](int64_t index, int64_t first, int64_t count) {
    auto* group = reinterpret_cast<InputGroup<Integer>*>(inputs + index * slice_stride);
    for (int64_t column = first; column < first + count; column += kInputGroup) round_group(x + column, *group++);
  });
}

// Each lane's sum of products over a group. Without VNNI, 4-bit weights build it up in two halves of 16 bits, each of
// which holds its 16 products of at most 15 * 127.
template <int Bits>
struct Dot {
  TURBO_INLINE void add(Words weights, Words inputs) {
#ifdef __AVX512VNNI__
    const __m512i a = __m512i(weights), b = __m512i(inputs), c = __m512i(sum);
    sum = Words(Bits == 4 ? _mm512_dpbusd_epi32(c, a, b) : _mm512_dpwssd_epi32(c, a, b));
#else
    using Halves = VectorOf<uint16_t, 2 * kLanes>::Type;
    sum = Bits == 4 ? Words(Halves(sum) + Halves(multiply_bytes(weights, inputs)))
                    : sum + multiply_halves(weights, inputs);
    asm("" : "+v"(sum));  // or the compiler regroups the additions, and runs out of registers
#endif
  }

  TURBO_INLINE Floats total() const {
#ifndef __AVX512VNNI__
    if (Bits == 4) return to_floats(multiply_halves(sum, Words{} + 0x00010001));
#endif
    return to_floats(sum);
  }

  Words sum{};
};

// One group of Tokens tokens, whose groups are a slice apart, times its units of a tile's panels.
template <class Group, int Tokens>
TURBO_INLINE void multiply_group(const Group* x, const uint8_t* units, int64_t stride, Prefetcher& prefetcher,
                                 Dot<Group::kBits> (&dots)[Tokens][kTileVectors]) {
  constexpr uint32_t kEvenFields = Group::kBits == 4 ? 0x0f0f0f0f : 0x00ff00ff;
  TURBO_UNROLL for (int half = 0; half < 2 * Group::kUnits; ++half) {
    if (half % 2 == 0) prefetcher.step<kTilePanels>();
    Words weights[kTileVectors];
    TURBO_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      const uint8_t* unit =
          units + v / kPanelVectors * stride + 4 * (half / 2 * kPanelRows + v % kPanelVectors * kLanes);
      weights[v] = load<Words>(unit) >> (half % 2 * Group::kBits) & kEvenFields;
    }
    TURBO_UNROLL for (int t = 0; t < Tokens; ++t) {
      const Words inputs =
          Words{} + load<uint32_t>(reinterpret_cast<const uint8_t*>(x[t * kSliceGroups].integers) + 4 * half);
      TURBO_UNROLL for (int v = 0; v < kTileVectors; ++v) dots[t][v].add(weights[v], inputs);
    }
  }
}

// Scales what `multiply_group` found. Without zero points it takes one multiplication less, of about ten in all.
template <bool Zeros, class Group, int Tokens>
TURBO_INLINE void add_group(const Group* x, const PanelLayout& layout, const uint8_t* data,
                            const Dot<Group::kBits> (&dots)[Tokens][kTileVectors], float* sums) {
  TURBO_UNROLL for (int v = 0; v < kTileVectors; ++v) {
    const uint8_t* group = data + v / kPanelVectors * layout.panel_bytes;
    const int row = v % kPanelVectors * kLanes;
    const Floats scales = load_scales(layout, group, row);
    const Floats zeros = Zeros ? load_zeros<Group::kBits>(layout, group, row) / Group::kMiddle : Floats{};
    TURBO_UNROLL for (int t = 0; t < Tokens; ++t) {
      const Group& input = x[t * kSliceGroups];
      const Floats total = dots[t][v].total(), offset = broadcast(input.offset);
      float* sum = sums + t * kBlockRows + v * kLanes;
      store(sum,
            multiply_add(Zeros ? multiply_add(zeros, offset, total) : total + offset, scales * input.step, load(sum)));
    }
  }
}

// The first Tokens tokens times every panel. The fp32 sums stay in memory, to leave the registers to the integers.
template <class Group, int Tokens>
__attribute__((noinline, flatten)) void multiply_tokens(const Group* inputs, float* __restrict sums,
                                                        const Panels& panels, Prefetcher first_panels) {
  const PanelLayout layout = *panels.layout;
  const int64_t stride = panels.stride;
  for (int panel = 0; panel < panels.count; panel += kTilePanels, first_panels.skip_panels(kTilePanels)) {
    const uint8_t* data = panels.data + panel * stride;
    Prefetcher prefetcher = first_panels;
    for (const Group *x = inputs, *end = x + panels.columns / kInputGroup; x != end; data += layout.group_bytes) {
      const uint8_t* units = data + layout.weights_offset;
      for (const Group* last = x + layout.group_columns / kInputGroup; x != last; ++x) {
        Dot<Group::kBits> dots[Tokens][kTileVectors];
        prefetcher.step<kTilePanels>();
        multiply_group(x, units, stride, prefetcher, dots);
        units += Group::kUnits * kPanelRows * 4;
        float* tile = sums + panel * kPanelRows;
        layout.format.zeros ? add_group<true>(x, layout, data, dots, tile)
                            : add_group<false>(x, layout, data, dots, tile);
      }
    }
  }
}

template <class Group>
void multiply_block(const LinearBlock& block, float* sums) {
  std::memset(sums, 0, block.tokens * kBlockRows * sizeof(float));
  for_each_slice(block, [&](const uint8_t* inputs, const Panels& panels, const Upcoming& upcoming, bool) {
    const Prefetcher whole(upcoming, (block.tokens + kIntegerTokens - 1) / kIntegerTokens,
                           panels.columns / kInputGroup * (Group::kUnits + 1));
    for_each_tile<kIntegerTokens>(0, block.tokens, whole, [&](auto tokens, int first, const Prefetcher& prefetcher) {
      multiply_tokens<Group, tokens.kValue>(reinterpret_cast<const Group*>(inputs) + first * kSliceGroups,
                                            sums + first * kBlockRows, panels, prefetcher);
    });
  });
}

template <class Integer>
constexpr Product product(InputRounding rounding) {
  return {rounding, kSliceGroups * sizeof(InputGroup<Integer>), stage<Integer>, multiply_block<InputGroup<Integer>>};
}

}  // namespace

void use_integers(Kernels& kernels) {
  kernels.int8 = product<int16_t>(InputRounding::int16);
  kernels.int4 = product<int8_t>(InputRounding::int8);
}

}  // namespace turbo::cpu::TURBO_KERNEL_ISA
