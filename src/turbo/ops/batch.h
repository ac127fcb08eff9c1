// The tables that describe a step to the device. Ops read every length and position from them, and take only
// the tables' sizes from the host, so a step can replay as a graph.
#pragma once

#include <cstdint>

#include "turbo/core/tensor.h"
#include "turbo/ops/rope.h"

namespace turbo {

// In place of a start or a token id: take it from the slot, where the previous step's sampling left it.
inline constexpr int32_t kFromSlot = -1;
// In place of a slot, a position or a cache row: this entry only pads the batch to a graph's size.
inline constexpr int32_t kPadding = -1;

// What a running sequence carries from one step to the next on the device.
struct SlotState {
  int32_t length;      // tokens in the cache
  int32_t next_token;  // sampled, and not yet in the cache
};

struct BatchSequence {
  int32_t slot;         // or kPadding, with one token of id 0
  int32_t first_token;  // where its tokens begin in the batch
  int32_t token_count;
  int32_t start;       // the position of its first token, or kFromSlot until BeginStep has run
  int32_t first_page;  // where its page table begins in `Batch::pages`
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
  int decoding = 0;   // this many sequences come first, and have one token each; padding is among them
  int longest = 0;    // the largest token_count of the others
  // [sequences, blocks of one state] i32: each sequence's blocks of the pool (state_layout.h). Absent if the model has
  // no recurrent layer. A padding sequence's row is never read.
  Tensor states{};
  // [tokens, kRopeAxes] i32, optional: what RoPE adds to a token's position on each axis. The host knows these even
  // where only the device knows the position, since all the text after a picture has the same.
  Tensor rope_shifts{};
};

}  // namespace turbo
