// The sampler's tables and its random numbers, which all back ends share. See Sample in ops.h for the arithmetic.
#pragma once

#include <cstdint>

#include "turbo/core/math.h"

namespace turbo {

inline constexpr int kMaxLogprobs = 1024;
inline constexpr int kMaxTokenBiases = 2048;  // a row

// In place of a sampled id.
inline constexpr int32_t kNotFinite = -1;       // the model's logits held a NaN or an infinity
inline constexpr int32_t kNothingAllowed = -2;  // every token was banned
inline constexpr int32_t kRejected = -3;        // the row follows a draft that was not accepted

// A token's entry in a slot's counts: whether the prompt holds it, and how often it was generated (saturating).
inline constexpr uint16_t kInPrompt = 0x8000;
inline constexpr uint16_t kCountMask = 0x7fff;

TURBO_HOST_DEVICE inline uint16_t counted(uint16_t seen) { return seen + ((seen & kCountMask) < kCountMask); }

// A mask has a bit for each token, which is set if the token is allowed: bit t % 32 of word t / 32.
inline constexpr int kMaskWordBits = 32;
inline constexpr int32_t kNoMask = -1;

constexpr int64_t mask_words(int64_t tokens) { return ceil_div(tokens, kMaskWordBits); }

TURBO_HOST_DEVICE inline bool allows(const uint32_t* mask, int32_t token) {
  return mask[token / kMaskWordBits] >> token % kMaskWordBits & 1;
}

struct TokenBias {
  int32_t token;  // distinct within a row
  float bias;     // finite, or -infinity
  int32_t until;  // the token is banned outright at positions below this, which is how a minimum length is kept
};

struct SampleRow {
  int32_t sequence;   // its index in Batch::sequences, or kPadding
  float temperature;  // 0 for the argmax
  int32_t top_k;      // 0 for all
  float top_p;
  float min_p;
  float repetition_penalty;
  float presence_penalty;
  float frequency_penalty;
  uint32_t seed_low;
  uint32_t seed_high;
  int32_t first_bias;  // in Sample::biases
  int32_t bias_count;
  int32_t logprobs;    // how many of the best tokens to report
  int32_t mask;        // its row of Sample::masks, or kNoMask
  int32_t drafts = 0;  // it follows this many of its sequence's drafts

  // Only then are the slot's counts read and advanced.
  TURBO_HOST_DEVICE bool penalized() const {
    return repetition_penalty != 1 || presence_penalty != 0 || frequency_penalty != 0;
  }
};

// The argmax, with everything else off.
inline constexpr SampleRow kGreedyRow{0, 0, 0, 1, 0, 1, 0, 0, 0, 0, 0, 0, 0, kNoMask};

struct TokenLogprob {
  int32_t token;
  float logprob;
};

TURBO_HOST_DEVICE inline float penalize(float logit, uint16_t seen, const SampleRow& row) {
  if (seen == 0) return logit;
  logit = logit > 0 ? logit / row.repetition_penalty : logit * row.repetition_penalty;
  const int count = seen & kCountMask;
  return count == 0 ? logit : logit - row.presence_penalty - row.frequency_penalty * static_cast<float>(count);
}

// SplitMix64's finaliser.
TURBO_HOST_DEVICE inline uint64_t mix_bits(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
  x = (x ^ x >> 27) * 0x94d049bb133111ebu;
  return x ^ x >> 31;
}

// Uniform in (0, 1), and a function of the seed, the position and the token alone. It is finest near 0, which is
// where a token wins the race, so an unlikely token's chance is not rounded up.
TURBO_HOST_DEVICE inline float race_uniform(const SampleRow& row, int32_t position, int32_t token) {
  const uint64_t seed = mix_bits((uint64_t{row.seed_high} << 32 | row.seed_low) + 0x9e3779b97f4a7c15u);
  const uint64_t bits = mix_bits(seed + (static_cast<uint64_t>(position) << 32 | static_cast<uint32_t>(token)));
  return static_cast<float>(bits >> 16 | 1) * 0x1.fffffep-49f;
}

}  // namespace turbo
