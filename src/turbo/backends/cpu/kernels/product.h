// The product of some fp32 rows and some panels of weights. Each output is one chain of multiply-adds over the columns
// in order, in a lane of its own, so no choice of tile can change a bit of it.
#pragma once

#include "turbo/backends/cpu/kernels/vector.h"
#include "turbo/ops/cpu_layout.h"

namespace turbo::cpu::TURBO_KERNEL_ISA {

inline constexpr int kPanelVectors = kPanelRows / kLanes;
inline constexpr int kTileTokens = kAccumulators / kPanelVectors;

// The formats. Each decodes one of the columns that a vector of units holds.

struct F32 {
  static constexpr int kUnitBytes = 4, kUnitColumns = 1;
  static constexpr bool kQuantized = false;
  TURBO_INLINE Floats decode(const uint8_t* units, int) const { return load(units); }
};

struct F16 {
  static constexpr int kUnitBytes = 2, kUnitColumns = 1;
  static constexpr bool kQuantized = false;
  TURBO_INLINE Floats decode(const uint8_t* units, int) const { return load_f16(units); }
};

struct Bf16 {
  static constexpr int kUnitBytes = 4, kUnitColumns = 2;
  static constexpr bool kQuantized = false;
  TURBO_INLINE Floats decode(const uint8_t* units, int column) const {
    const Words pair = load<Words>(units);
    return from_bits(column == 0 ? pair << 16 : pair & 0xffff0000);
  }
};

TURBO_INLINE Floats load_scales(const PanelLayout& layout, const uint8_t* group, int row) {
  return layout.format.dtype == DType::f32   ? load(group + 4 * row)
         : layout.format.dtype == DType::f16 ? load_f16(group + 2 * row)
                                             : from_bits(load_u16(group + 2 * row) << 16);
}

template <int Bits>
struct Quantized {
  static constexpr int kUnitBytes = 4, kUnitColumns = 32 / Bits;
  static constexpr bool kQuantized = true;
  Floats scale;
  Floats offset;

  TURBO_INLINE void begin_group(const PanelLayout& layout, const uint8_t* group, int row) {
    scale = load_scales(layout, group, row);
    const Floats zero =
        layout.format.zeros ? to_floats(load_u8(group + layout.zeros_offset + row)) : broadcast(1 << (Bits - 1));
    offset = -zero * scale;
  }

  TURBO_INLINE Floats decode(const uint8_t* units, int column) const {
    return multiply_add(to_floats(load<Words>(units) >> (Bits * column) & ((1 << Bits) - 1)), scale, offset);
  }
};

struct Fp8 {
  static constexpr int kUnitBytes = 4, kUnitColumns = 4;
  static constexpr bool kQuantized = true;
  Floats scale;

  TURBO_INLINE void begin_group(const PanelLayout& layout, const uint8_t* group, int row) {
    scale = load_scales(layout, group, row);
  }

  // It makes no fp32 subnormal, which would cost a hundred cycles. A subnormal code f is read as 2^-7 (1 + f), and
  // stands for 2^-6 f: that is twice as much less 2^-6, which for any other code is the larger of the two.
  TURBO_INLINE Floats decode(const uint8_t* units, int column) const {
    const Words code = load<Words>(units) << (24 - 8 * column);
    const Floats normal = from_bits((code >> 4 & 0x07f00000) + ((127 - 7) << 23));
    const Floats subnormal = multiply_add(normal, broadcast(2), broadcast(-0x1p-6f));
    return from_bits(bits_of(subnormal < normal ? subnormal : normal) | (code & 0x80000000)) * scale;
  }
};

// Some columns of consecutive panels.
struct Panels {
  const uint8_t* data;  // the first panel's first group or, if it is dense, first unit
  int64_t stride;       // in bytes
  int count;
  int64_t columns;
  const uint8_t* upcoming;    // as much is prefetched from here as is read from `data`
  const PanelLayout* layout;  // if they are quantised
};

// Into the L2 cache, to leave L1 to the tile in hand. Any address will do.
TURBO_INLINE void prefetch(const uint8_t* data, uintptr_t ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(data) + ahead), 0, 2);
}

// Calls visit(column, panel, weights) for the first Count panels, column by column.
template <class Format, int Count, class Visit>
TURBO_INLINE void for_each_column(const Panels& panels, Visit visit) {
  const int64_t stride = panels.stride, columns = panels.columns;
  const uint8_t* data = panels.data;
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(panels.upcoming) - reinterpret_cast<uintptr_t>(data);
  for (int64_t column = 0; column < columns;) {
    Format formats[Count][kPanelVectors];
    int64_t group_end = columns;
    if constexpr (Format::kQuantized) {
      TURBO_UNROLL for (int p = 0; p < Count; ++p) {
        prefetch(data + p * stride, ahead);
        TURBO_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          formats[p][v].begin_group(*panels.layout, data + p * stride, v * kLanes);
        }
      }
      data += panels.layout->weights_offset;
      group_end = column + panels.layout->group_columns;
    }
    for (; column < group_end; column += Format::kUnitColumns, data += kPanelRows * Format::kUnitBytes) {
      TURBO_UNROLL for (int p = 0; p < Count; ++p) prefetch(data + p * stride, ahead);
      TURBO_UNROLL for (int c = 0; c < Format::kUnitColumns; ++c) {
        TURBO_UNROLL for (int p = 0; p < Count; ++p) {
          Floats weights[kPanelVectors];
          TURBO_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
            weights[v] = formats[p][v].decode(data + p * stride + v * kLanes * Format::kUnitBytes, c);
          }
          visit(column + c, p, weights);
        }
      }
    }
  }
}

// The other side of a product, and its result.
struct Rows {
  const float* x;  // [count, columns]
  int64_t x_stride;
  int count;
  float* sums;  // [count, panels * kPanelRows]
  int64_t sums_stride;
  bool resume;  // whether the chains go on from `sums`, or start from 0
};

// The first Tokens rows times the first Count panels, in registers.
template <class Format, int Tokens, int Count>
TURBO_INLINE void multiply_tile(const Rows& rows, const Panels& panels) {
  constexpr int kWidth = Count * kPanelVectors;
  const float* const x = rows.x;
  float* const sums = rows.sums;
  const int64_t x_stride = rows.x_stride, sums_stride = rows.sums_stride;
  Floats tile[Tokens][kWidth];
  TURBO_UNROLL for (int t = 0; t < Tokens; ++t) {
    TURBO_UNROLL for (int v = 0; v < kWidth; ++v) {
      tile[t][v] = rows.resume ? load(sums + t * sums_stride + v * kLanes) : Floats{};
    }
  }
  for_each_column<Format, Count>(panels, [&](int64_t column, int p, const Floats* weights) {
    TURBO_UNROLL for (int t = 0; t < Tokens; ++t) {
      const Floats input = broadcast(x[t * x_stride + column]);
      TURBO_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        Floats& sum = tile[t][p * kPanelVectors + v];
        sum = multiply_add(input, weights[v], sum);
      }
    }
  });
  TURBO_UNROLL for (int t = 0; t < Tokens; ++t) {
    TURBO_UNROLL for (int v = 0; v < kWidth; ++v) store(sums + t * sums_stride + v * kLanes, tile[t][v]);
  }
}

// Few tokens take several panels at once, to hide the latency of their chains and to keep more loads in flight.
template <class Format>
constexpr int tile_panels(int tokens) {
  if (Format::kQuantized) return 1;  // decoding hides the latency, and scales take registers
  return tokens * 4 <= kTileTokens ? 4 : tokens * 2 <= kTileTokens ? 2 : 1;
}

// The first Tokens rows times every panel.
template <class Format, int Tokens, int Count = tile_panels<Format>(Tokens)>
__attribute__((noinline, flatten)) void multiply_rows(Rows rows, Panels panels) {
  for (; panels.count >= Count; panels.count -= Count) {
    multiply_tile<Format, Tokens, Count>(rows, panels);
    rows.sums += Count * kPanelRows;
    panels.data += Count * panels.stride;
    panels.upcoming += Count * panels.stride;
  }
  if constexpr (Count > 1) {
    if (panels.count > 0) multiply_rows<Format, Tokens, Count / 2>(rows, panels);
  }
}

template <class Format, int Tokens = kTileTokens>
void multiply(Rows rows, const Panels& panels) {
  for (; rows.count >= Tokens; rows.count -= Tokens) {
    multiply_rows<Format, Tokens>(rows, panels);
    rows.x += Tokens * rows.x_stride;
    rows.sums += Tokens * rows.sums_stride;
  }
  if constexpr (Tokens > 1) {
    if (rows.count > 0) multiply<Format, Tokens - 1>(rows, panels);
  }
}

}  // namespace turbo::cpu::TURBO_KERNEL_ISA
