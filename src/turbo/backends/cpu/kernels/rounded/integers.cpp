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
// From so many tiles of tokens on, it pays to unpack the weights once for them all.
constexpr int kTilesToUnpack = 3;

using Halves = VectorOf<uint16_t, 2 * kLanes>::Type;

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

// The weights of a tile's panels that meet one InputGroup, as they are stored.
template <class Group>
struct Packed {
  // Two for each unit.
  TURBO_INLINE Words operand(int index, int v) const {
    const Words unit = load<Words>(units + panel(v) + 4 * (index / 2 * kPanelRows + row(v)));
    if (Group::kBits == 4) return unit >> (index % 2 * 4) & 0x0f0f0f0f;
    return index % 2 == 0 ? unit & 0x00ff00ff : Words(Halves(unit) >> 8);
  }
  TURBO_INLINE Floats scale(int v) const { return load_scales(layout, group + panel(v), row(v)); }
  // In units of kMiddle.
  TURBO_INLINE Floats zero(int v) const {
    return load_zeros<Group::kBits>(layout, group + panel(v), row(v)) / Group::kMiddle;
  }

  TURBO_INLINE int64_t panel(int v) const { return v / kPanelVectors * layout.panel_bytes; }
  static TURBO_INLINE int row(int v) { return v % kPanelVectors * kLanes; }

  const PanelLayout& layout;
  const uint8_t* group;  // the first panel's, which may span several InputGroups
  const uint8_t* units;
};

// The same, decoded once for many tokens.
template <class Group>
struct Unpacked {
  TURBO_INLINE void assign(const Packed<Group>& packed) {
    TURBO_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      TURBO_UNROLL for (int index = 0; index < 2 * Group::kUnits; ++index) operands[index][v] =
          packed.operand(index, v);
      scales[v] = packed.scale(v);
      zeros[v] = packed.zero(v);
    }
  }

  TURBO_INLINE Words operand(int index, int v) const { return operands[index][v]; }
  TURBO_INLINE Floats scale(int v) const { return scales[v]; }
  TURBO_INLINE Floats zero(int v) const { return zeros[v]; }

  Words operands[2 * Group::kUnits][kTileVectors];
  Floats scales[kTileVectors], zeros[kTileVectors];
};

// Calls visit(index, packed) for each InputGroup of the tile whose first panel is at `data`.
template <class Group, class Visit>
TURBO_INLINE void for_each_group(const PanelLayout& layout, const uint8_t* data, int64_t columns, Visit visit) {
  const uint8_t* units = data + layout.weights_offset;
  // A single loop: an inner one would often run just once, and is slow to set up.
  for (int64_t index = 0; index < columns / kInputGroup; ++index) {
    visit(index, Packed<Group>{layout, data, units});
    units += Group::kUnits * kPanelRows * 4;
    if (units == data + layout.group_bytes) {
      data = units;
      units += layout.weights_offset;
    }
  }
}

// Scales a group's sums. Without zero points it takes one multiplication less, of about ten in all.
template <bool Zeros, class Group, class Weights, int Tokens>
TURBO_INLINE void add_group(const Group* x, const Weights& weights,
                            const Dot<Group::kBits> (&dots)[Tokens][kTileVectors], float* sums) {
  TURBO_UNROLL for (int v = 0; v < kTileVectors; ++v) {
    const Floats scales = weights.scale(v), zeros = Zeros ? weights.zero(v) : Floats{};
    TURBO_UNROLL for (int t = 0; t < Tokens; ++t) {
      const Group& input = x[t * kSliceGroups];
      const Floats total = dots[t][v].total(), offset = broadcast(input.offset);
      float* sum = sums + t * kBlockRows + v * kLanes;
      store(sum,
            multiply_add(Zeros ? multiply_add(zeros, offset, total) : total + offset, scales * input.step, load(sum)));
    }
  }
}

// One group of Tokens tokens, whose groups are a slice apart, times a tile's weights. The fp32 sums stay in memory, to
// leave the registers to the integers.
template <int Tokens, class Group, class Weights>
TURBO_INLINE void multiply_group(const Group* x, const Weights& weights, bool zeros, Prefetcher& prefetcher,
                                 float* sums) {
  Dot<Group::kBits> dots[Tokens][kTileVectors];
  prefetcher.step<kTilePanels>();
  TURBO_UNROLL for (int index = 0; index < 2 * Group::kUnits; ++index) {
    if (index % 2 == 0) prefetcher.step<kTilePanels>();
    Words operands[kTileVectors];
    TURBO_UNROLL for (int v = 0; v < kTileVectors; ++v) operands[v] = weights.operand(index, v);
    TURBO_UNROLL for (int t = 0; t < Tokens; ++t) {
      const Words inputs =
          Words{} + load<uint32_t>(reinterpret_cast<const uint8_t*>(x[t * kSliceGroups].integers) + 4 * index);
      TURBO_UNROLL for (int v = 0; v < kTileVectors; ++v) dots[t][v].add(operands[v], inputs);
    }
  }
  zeros ? add_group<true>(x, weights, dots, sums) : add_group<false>(x, weights, dots, sums);
}

template <class Group>
Prefetcher spread_over(int tokens, const Panels& panels, const Upcoming& upcoming) {
  return {upcoming, (tokens + kIntegerTokens - 1) / kIntegerTokens, panels.columns / kInputGroup * (Group::kUnits + 1)};
}

// The first Tokens tokens times every panel.
template <int Tokens, class Group>
__attribute__((noinline, flatten)) void multiply_packed(const Group* x, float* __restrict sums, Panels panels,
                                                        Prefetcher first_panels) {
  const PanelLayout layout = *panels.layout;
  for (int panel = 0; panel < panels.count; panel += kTilePanels, first_panels.skip_panels(kTilePanels)) {
    Prefetcher prefetcher = first_panels;
    for_each_group<Group>(layout, panels.data + panel * panels.stride, panels.columns, [&](int64_t index, auto packed) {
      multiply_group<Tokens>(x + index, packed, layout.format.zeros, prefetcher, sums + panel * kPanelRows);
    });
  }
}

// Whole tiles of tokens times every panel.
template <class Group>
__attribute__((noinline, flatten)) void multiply_unpacked(const Group* x, int tokens, float* sums, Panels panels,
                                                          Prefetcher first_panels) {
  const PanelLayout layout = *panels.layout;
  Unpacked<Group> weights[kSliceGroups];
  for (int panel = 0; panel < panels.count; panel += kTilePanels, first_panels.skip_panels(kTilePanels)) {
    for_each_group<Group>(layout, panels.data + panel * panels.stride, panels.columns,
                          [&](int64_t index, auto packed) { weights[index].assign(packed); });
    Prefetcher prefetcher = first_panels;
    for (int first = 0; first < tokens; first += kIntegerTokens) {
      for (int64_t index = 0; index < panels.columns / kInputGroup; ++index) {
        multiply_group<kIntegerTokens>(x + first * kSliceGroups + index, weights[index], layout.format.zeros,
                                       prefetcher, sums + first * kBlockRows + panel * kPanelRows);
      }
    }
  }
}

template <class Group>
void multiply_block(const LinearBlock& block, float* sums) {
  const int tiles = block.tokens / kIntegerTokens, shared = tiles >= kTilesToUnpack ? tiles * kIntegerTokens : 0;
  std::memset(sums, 0, block.tokens * kBlockRows * sizeof(float));
  for_each_slice(block, [&](const uint8_t* inputs, const Panels& panels, const Upcoming& upcoming, bool) {
    const auto* x = reinterpret_cast<const Group*>(inputs);
    if (shared > 0) multiply_unpacked(x, shared, sums, panels, spread_over<Group>(shared, panels, upcoming));
    for_each_tile<kIntegerTokens>(shared, block.tokens, spread_over<Group>(block.tokens, panels, upcoming),
                                  [&](auto tokens, int first, const Prefetcher& prefetcher) {
                                    multiply_packed<tokens.kValue>(x + first * kSliceGroups, sums + first * kBlockRows,
                                                                   panels, prefetcher);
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
