// The product of some rows of floats and some panels of weights. Each output is one chain of multiply-adds over the
// columns in order, in a lane of its own, so no choice of tile can change a bit of it.
#pragma once

#include "turbo/backends/cpu/kernels/vector.h"
#include "turbo/ops/cpu_layout.h"

namespace turbo::cpu::TURBO_KERNEL_ISA {

inline constexpr int kPanelVectors = kPanelRows / kLanes;
// A tile is two vectors wide at least, so that each input that is loaded serves twice.
inline constexpr int kTilePanels = kPanelVectors == 1 ? 2 : 1;
inline constexpr int kTileVectors = kTilePanels * kPanelVectors;

template <class Weights>
inline constexpr int kTileTokens = Weights::kAccumulators / kTileVectors;

// The formats. A vector of units serves kUnitSteps steps of a chain, and `decode` gives the weights for one.

struct Format {
  static constexpr int kUnitSteps = 1, kStepColumns = 1;
  static constexpr int kAccumulators = kRegisters * 3 / 4;
  static constexpr int kInputStride = kInputFloats;
  static constexpr int kPanelMultiple = kTilePanels;  // matrices have whole tiles, and attention's pages do not
  static constexpr bool kQuantized = false;
  static TURBO_INLINE Floats step(Floats inputs, Floats weights, Floats sums) {
    return multiply_add(inputs, weights, sums);
  }
};

struct F32 : Format {
  static constexpr int kUnitBytes = 4, kPanelMultiple = 1;
  TURBO_INLINE Floats decode(const uint8_t* units, int) const { return load(units); }
};

struct F16 : Format {
  static constexpr int kUnitBytes = 2, kPanelMultiple = 1;
  TURBO_INLINE Floats decode(const uint8_t* units, int) const { return load_f16(units); }
};

// Memory to ask for while a product runs: `bytes` of each of as many panels as it has. Any address will do.
struct Upcoming {
  const uint8_t* data;
  int64_t stride;
  int64_t bytes;
};

// Asks for it evenly over `tiles` tiles of `steps` steps each, so that memory works while the processor does.
class Prefetcher {
 public:
  TURBO_INLINE Prefetcher(const Upcoming& upcoming, int tiles, int64_t steps)
      : next_(reinterpret_cast<uintptr_t>(upcoming.data)),
        stride_(upcoming.stride),
        pace_(static_cast<uint32_t>(upcoming.bytes + tiles * steps - 1) / static_cast<uint32_t>(tiles * steps)),
        tile_bytes_(pace_ * steps) {}

  // Into the L2 cache, to leave L1 to the tile in hand.
  template <int Panels>
  TURBO_INLINE void step() {
    TURBO_UNROLL for (int p = 0; p < Panels; ++p)
        __builtin_prefetch(reinterpret_cast<void*>(next_ + p * stride_), 0, 2);
    next_ += pace_;
  }
  TURBO_INLINE void skip_panels(int panels) { next_ += panels * stride_; }
  TURBO_INLINE void skip_tile() { next_ += tile_bytes_; }

 private:
  uintptr_t next_, stride_, pace_, tile_bytes_;
};

// Some columns of consecutive panels.
struct Panels {
  const uint8_t* data;  // the first panel's first group or, if it is dense, first unit
  int64_t stride;       // in bytes
  int count;
  int64_t columns;
  const PanelLayout* layout;  // if they are quantised
};

// Calls visit(step, weights) step by step, where weights(v) decodes vector v of the first Count panels.
template <class Weights, int Count, class Visit>
TURBO_INLINE void for_each_step(const Panels& panels, Prefetcher prefetcher, Visit visit) {
  constexpr int kWidth = Count * kPanelVectors;
  const int64_t stride = panels.stride, steps = panels.columns / Weights::kStepColumns;
  const uint8_t* data = panels.data;
  for (int64_t step = 0; step < steps;) {
    Weights formats[kWidth];
    int64_t group_end = steps;
    if constexpr (Weights::kQuantized) {
      TURBO_UNROLL for (int v = 0; v < kWidth; ++v) {
        formats[v].begin_group(*panels.layout, data + v / kPanelVectors * stride, v % kPanelVectors * kLanes);
      }
      data += panels.layout->weights_offset;
      group_end = step + panels.layout->group_columns;
    }
    for (; step < group_end; step += Weights::kUnitSteps, data += kPanelRows * Weights::kUnitBytes) {
      prefetcher.step<Count>();
      TURBO_UNROLL for (int s = 0; s < Weights::kUnitSteps; ++s) {
        visit(step + s, [&](int v) {
          return formats[v].decode(data + v / kPanelVectors * stride + v % kPanelVectors * kLanes * Weights::kUnitBytes,
                                   s);
        });
      }
    }
  }
}

// The other side of a product, and its result.
struct Rows {
  const float* x;  // [count, kInputStride]: a constant stride leaves the registers to the weights' addresses
  int count;
  float* sums;  // [count, panels * kPanelRows]
  int64_t sums_stride;
  bool resume;  // whether the chains go on from `sums`, or start from 0
};

// The first Tokens rows times the first Count panels, in registers.
template <class Weights, int Tokens, int Count>
TURBO_INLINE void multiply_tile(const Rows& rows, const Panels& panels, const Prefetcher& prefetcher) {
  constexpr int kWidth = Count * kPanelVectors;
  const float* const x = rows.x;
  float* const sums = rows.sums;
  const int64_t sums_stride = rows.sums_stride;
  Floats tile[Tokens][kWidth];
  TURBO_UNROLL for (int t = 0; t < Tokens; ++t) {
    TURBO_UNROLL for (int v = 0; v < kWidth; ++v) {
      tile[t][v] = rows.resume ? load(sums + t * sums_stride + v * kLanes) : Floats{};
    }
  }
  for_each_step<Weights, Count>(panels, prefetcher, [&](int64_t step, auto weights) {
    // Of the inputs and the weights, the fewer wait in registers while the others pass.
    constexpr int kHeld = Tokens < kWidth ? 1 : kWidth;
    TURBO_UNROLL for (int first = 0; first < kWidth; first += kHeld) {
      Floats held[kHeld];
      TURBO_UNROLL for (int v = 0; v < kHeld; ++v) held[v] = weights(first + v);
      TURBO_UNROLL for (int t = 0; t < Tokens; ++t) {
        const Floats input = broadcast(x[t * Weights::kInputStride + step]);
        TURBO_UNROLL for (int v = 0; v < kHeld; ++v) tile[t][first + v] =
            Weights::step(input, held[v], tile[t][first + v]);
      }
    }
  });
  TURBO_UNROLL for (int t = 0; t < Tokens; ++t) {
    TURBO_UNROLL for (int v = 0; v < kWidth; ++v) store(sums + t * sums_stride + v * kLanes, tile[t][v]);
  }
}

// Few tokens take several panels at once, to hide the latency of their chains and to keep more loads in flight.
template <class Weights>
constexpr int tile_panels(int tokens) {
  if (Weights::kQuantized) return kTilePanels;  // decoding hides the latency, and scales take registers
  const int most = Weights::kAccumulators / (tokens * kPanelVectors);
  return most >= 4 ? 4 : most >= 2 ? 2 : 1;
}

// The first Tokens rows times every panel.
template <class Weights, int Tokens, int Count = tile_panels<Weights>(Tokens)>
__attribute__((noinline, flatten)) void multiply_rows(Rows rows, Panels panels, Prefetcher prefetcher) {
  for (; panels.count >= Count; panels.count -= Count) {
    multiply_tile<Weights, Tokens, Count>(rows, panels, prefetcher);
    rows.sums += Count * kPanelRows;
    panels.data += Count * panels.stride;
    prefetcher.skip_panels(Count);
  }
  if constexpr (Count > Weights::kPanelMultiple) {
    if (panels.count > 0) multiply_rows<Weights, Tokens, Count / 2>(rows, panels, prefetcher);
  }
}

template <int Value>
struct Constant {
  static constexpr int kValue = Value;
};

// Calls tile(Constant<tokens>, first token, prefetcher) for as many tiles of Tokens as fit, and then for the rest.
template <int Tokens, class Tile>
TURBO_INLINE void for_each_tile(int first, int count, Prefetcher prefetcher, Tile tile) {
  for (; first + Tokens <= count; first += Tokens, prefetcher.skip_tile()) tile(Constant<Tokens>(), first, prefetcher);
  if constexpr (Tokens > 1) {
    if (first < count) for_each_tile<Tokens - 1>(first, count, prefetcher, tile);
  }
}

template <class Weights>
void multiply(const Rows& rows, const Panels& panels, const Upcoming& upcoming) {
  constexpr int kTokens = kTileTokens<Weights>;
  const Prefetcher whole(upcoming, (rows.count + kTokens - 1) / kTokens,
                         panels.columns / (Weights::kUnitSteps * Weights::kStepColumns));
  for_each_tile<kTokens>(0, rows.count, whole, [&](auto tokens, int first, const Prefetcher& prefetcher) {
    Rows tile = rows;
    tile.x += first * Weights::kInputStride;
    tile.sums += first * rows.sums_stride;
    multiply_rows<Weights, tokens.kValue>(tile, panels, prefetcher);
  });
}

}  // namespace turbo::cpu::TURBO_KERNEL_ISA
