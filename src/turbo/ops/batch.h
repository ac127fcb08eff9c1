// The tables that describe a step to the device. Ops read every length and position from them, and take only
// the tables' sizes from the host, so a step can replay as a graph.
#pragma once

#include <cstdint>

#include "turbo/core/math.h"
#include "turbo/core/tensor.h"
#include "turbo/ops/rope.h"

namespace turbo {

// In place of a start or a token id: take it from the slot, where the previous step's sampling left it.
inline constexpr int32_t kFromSlot = -1;
// In place of a slot, a position or a cache row: this entry only pads the batch to a graph's size.
inline constexpr int32_t kPadding = -1;

// A draft is a guess at a sequence's next token. A step verifies at most this many for each sequence.
inline constexpr int kMaxDrafts = 7;
// The model's own drafts are made in rounds, one token in each. This stands for a step that is not such a round.
inline constexpr int kNoRound = -1;

// What a running sequence carries from one step to the next on the device.
struct SlotState {
  int32_t length;                   // tokens in the cache
  int32_t next_token;               // sampled, and not yet in the cache
  int32_t accepted = 0;             // of the drafts that its last step verified
  int32_t drafts[kMaxDrafts] = {};  // the model's own, to follow next_token

  TURBO_HOST_DEVICE int32_t token(int offset) const { return offset == 0 ? next_token : drafts[offset - 1]; }
};

struct BatchSequence {
  int32_t slot;         // or kPadding, with one token of id 0
  int32_t first_token;  // where its tokens begin in the batch
  int32_t token_count;
  int32_t start;         // the position of its first token, or kFromSlot until BeginStep has run
  int32_t first_page;    // where its page table begins in `Batch::pages`
  int32_t drafts = 0;    // all tokens of a decoding sequence but its first are drafts
  int32_t accepted = 0;  // the slot's, once BeginStep has taken `start` from there
};

// Two blocks of the cache's pool.
struct BlockCopy {
  int32_t source;
  int32_t target;
};

struct Batch {
  Tensor sequences;   // [sequences] BatchSequence, whose tokens follow one another
  Tensor pages;       // [any, 1] i32: the sequences' page tables, end to end
  Tensor token_ids;   // [tokens, 1] i32
  Tensor positions;   // [tokens, 1] i32, from BeginStep
  Tensor cache_rows;  // [tokens, 1] i32, from BeginStep: page * kPageTokens + offset
  int decoding = 0;   // this many sequences come first, and have 1 to `width` tokens each; padding is among them
  int longest = 0;    // the largest token_count of the others
  // [sequences, blocks of one state] i32: each sequence's blocks of the pool (state_layout.h). Absent if the model has
  // no recurrent layer. A padding sequence's row is never read.
  Tensor states{};
  // [tokens, kRopeAxes] i32, optional: what RoPE adds to a token's position on each axis. The host knows these even
  // where only the device knows the position, since all the text after a picture has the same.
  Tensor rope_shifts{};
  // Above 1, all sequences are decoding, and the batch may end in padding tokens that none of them owns. Ops that work
  // by sequence may leave the outputs of those unwritten.
  int width = 1;
};

}  // namespace turbo
