// Expands the tiles of a cache of 8 or 4 bits to fp32, which is exact, in the order of an fp16 cache's.
#pragma once

#include "turbo/backends/cpu/kernels.h"
#include "turbo/backends/cpu/kernels/vector.h"

namespace turbo::cpu::TURBO_KERNEL_ISA {

inline constexpr int kGroupPanels = kKvGroup / kPanelRows;
static_assert(kGroupPanels == 2, "a byte of 4-bit codes holds one of each");

// A tile, as AttentionBlock describes it.
template <int Bits>
struct QuantizedTile {
  static constexpr int kGroupBytes = kKvGroup * Bits / 8;
  static constexpr float kMiddle = 1 << (Bits - 1);

  // What one code more is worth, in a group of kLanes tokens.
  TURBO_INLINE Floats steps(int group, int token) const {
    const uint8_t* scales = data + kPageTokens * (dim / kKvGroup) * kGroupBytes;
    return load_f16(scales + (group * kPageTokens + token) * sizeof(uint16_t)) * (1 / kMiddle);
  }

  // The numbers of a group's first or second half. With 8 bits, the second's codes are `distance` further on.
  static TURBO_INLINE Floats decode(const uint8_t* codes, int half, int distance, Floats step) {
    const Words found = Bits == 8 ? load_u8(codes + half * distance) : load_u8(codes) >> (4 * half) & 15;
    return (to_floats(found) - kMiddle) * step;
  }

  // The panels that hold the tokens `seen`.
  void expand_keys(Range seen, float* wide) const {
    const int groups = dim / kKvGroup;
    for (int token = seen.begin / kPanelRows * kPanelRows; token < seen.end; token += kPanelRows) {
      for (int group = 0; group < groups; ++group) {
        const uint8_t* codes = data + (token * groups + group * kPanelRows) * kGroupBytes;
        float* out = wide + token * dim + group * kKvGroup * kPanelRows;
        prefetch_like(codes, kPanelRows * kGroupBytes);
        for (int lane = 0; lane < kPanelRows; lane += kLanes) {
          const Floats step = steps(group, token + lane);
          constexpr int kHalf = kPanelRows * kPanelRows;
          for (int at = lane; at < kHalf; at += kPanelRows) {
            store(out + at, decode(codes + at, 0, kHalf, step));
            store(out + at + kHalf, decode(codes + at, 1, kHalf, step));
          }
        }
      }
    }
  }

  void expand_values(Range seen, float* wide) const {
    for (int group = 0; group < dim / kKvGroup; ++group) {
      const uint8_t* codes = data + group * kPageTokens * kGroupBytes;
      float* out = wide + group * kKvGroup * kPageTokens;
      prefetch_like(codes, kPageTokens * kGroupBytes);
      float token_steps[kPageTokens];
      for (int token = 0; token < kPageTokens; token += kLanes) store(token_steps + token, steps(group, token));
      for (int token = seen.begin; token < seen.end; ++token) {
        const Floats step = broadcast(token_steps[token]);
        TURBO_UNROLL for (int i = 0; i < kKvGroup; i += kLanes) {
          const int half = i / kPanelRows, lane = i % kPanelRows;
          store(out + (half * kPageTokens + token) * kPanelRows + lane,
                decode(codes + token * kGroupBytes + lane, half, kPanelRows, step));
        }
      }
    }
  }

  // The same bytes of the upcoming tile.
  TURBO_INLINE void prefetch_like(const uint8_t* codes, int bytes) const {
    constexpr int kCacheLine = 64;
    for (int at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(upcoming + (codes - data) + at, 0, 2);
  }

  const uint8_t* data;
  const uint8_t* upcoming;
  int dim;
};

}  // namespace turbo::cpu::TURBO_KERNEL_ISA
