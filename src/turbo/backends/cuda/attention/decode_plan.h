// How decode attention is cut into blocks. This is plain C++, so that it can be counted for a card that is not there.
#pragma once

#include <algorithm>

#include "turbo/core/math.h"

namespace turbo::cuda::attention {

// The registers of a multiprocessor hold this many warps: one block of them in a small batch, two in a large one.
inline constexpr int kDecodeWarps = 8;

// A step is the keys that a warp takes at a time.
constexpr int step_keys(int arch, int dim) { return dim <= (arch == 70 ? 64 : 128) ? 32 : 16; }

// Of one row's result over some of the keys: fp16, and two floats of softmax.
constexpr int partial_bytes(int dim) { return 2 * dim + 8; }

struct DecodePlan {
  struct Work {
    int sequences;
    int rows;  // the most that a sequence has for one KV head
    int kv_heads;
    int dim;
  };

  struct Card {
    int arch;
    int multiprocessors;
    int64_t shared_bytes;   // for a block's partial results
    int64_t scratch_bytes;  // for all the blocks'
    int counters;
  };

  static constexpr int kMostRows = 16;
  // Up to this many steps, merging the work of several blocks takes longer than it saves.
  static constexpr int kMostUnsplitSteps = 16;
  static constexpr int kMostSplits = 80;
  // A large batch gets this many blocks a sequence, so that its long sequences can take several.
  static constexpr int kSplitsPerSequence = 2;

  DecodePlan(const Work& work, const Card& card)
      : row_tiles(ceil_div(work.rows, kMostRows)), rows(ceil_div(work.rows, row_tiles)) {
    const int64_t blocks_per_split = row_tiles * work.kv_heads, bytes = rows * partial_bytes(work.dim);
    const bool small_batch = kSplitsPerSequence * blocks_per_split * work.sequences <= card.multiprocessors;
    warps = small_batch ? kDecodeWarps : kDecodeWarps / 2;
    while (warps * bytes > card.shared_bytes) warps /= 2;

    // With no room for more splits than sequences there is one share, which splits nothing and touches no scratch.
    const int64_t resident = card.multiprocessors * (kDecodeWarps / warps) / blocks_per_split;
    const int64_t wanted =
        std::clamp<int64_t>(resident, kSplitsPerSequence * work.sequences, kMostSplits * work.sequences);
    const int64_t room = std::min<int64_t>(card.scratch_bytes / bytes, card.counters) / blocks_per_split;
    splits = static_cast<int>(std::max<int64_t>(work.sequences, std::min(wanted, room)));
    shares = splits - work.sequences + 1;
    // A split reads its queries, and its result is written and read again. That is then under a tenth of its keys.
    least_steps = ceil_div(20 * std::max(rows, 8), step_keys(card.arch, work.dim));
  }

  // A sequence's splits, in proportion to its part of the batch's steps. All together have at most `splits`.
  TURBO_HOST_DEVICE int splits_of(unsigned steps, unsigned total) const {
    if (steps <= kMostUnsplitSteps || steps < least_steps) return 1;
    const unsigned share = ceil_div(steps * shares, total), most = steps / least_steps;
    const int count = share < most ? share : most;
    return count < kMostSplits ? count : kMostSplits;
  }

  int row_tiles;
  int rows;  // of a block
  int warps;
  int splits;  // in the grid, for all sequences
  int shares;
  unsigned least_steps;  // of a split
};

}  // namespace turbo::cuda::attention
