// What MixExperts' callers, kernels and footprints agree on.
#pragma once

#include <cstdint>

#include "turbo/core/math.h"

namespace turbo {

inline constexpr int kMaxExperts = 1024;

// One matrix holds the same projection of every expert, and each expert starts on a tile of every back end.
// This is the step from one to the next, for experts of `rows` rows. The rows between them are never used.
TURBO_HOST_DEVICE constexpr int64_t expert_stride(int64_t rows) { return round_up(rows, 32); }

// A back end sorts its tokens' choices by expert, which gives each choice a slot.
struct alignas(8) ExpertChoice {
  int32_t slot;  // until they are sorted, the expert
  float weight;
};

// Neighbouring slots of one expert, few enough for one tile of a product.
struct alignas(16) ExpertTile {
  int32_t expert, first_slot, slots;
};

// A longer step is taken in runs of this many tokens, which bounds the scratch buffer.
inline constexpr int64_t kCpuExpertTokens = 512, kCudaExpertTokens = 4096;

// Where the tables of one run lie in the scratch buffer.
struct ExpertScratch {
  ExpertScratch(int64_t slots, int64_t hidden, int64_t width, int64_t activation_bytes) {
    const auto take = [this](int64_t size) {
      const int64_t offset = bytes;
      bytes += round_up(size, 256);
      return offset;
    };
    choices = take(slots * sizeof(ExpertChoice));
    slot_tokens = take(slots * sizeof(int32_t));
    tiles = take(slots * sizeof(ExpertTile));
    tile_count = take(slots > 0 ? sizeof(int32_t) : 0);
    units = take(slots * width * activation_bytes);
    terms = take(slots * hidden * sizeof(float));
  }

  int64_t bytes = 0;
  int64_t choices;      // [tokens, chosen] ExpertChoice, each token's best first
  int64_t slot_tokens;  // [slots] i32
  int64_t tiles;        // [at most slots] ExpertTile
  int64_t tile_count;   // i32
  int64_t units;        // [slots, width] act: the experts' hidden activations
  int64_t terms;        // [slots, hidden] f32: their outputs
};

}  // namespace turbo
