// A step as the device reads it: all its tables in one block of int32, so that one copy uploads them.
#pragma once

#include <vector>

#include "turbo/engine/plan/plan.h"
#include "turbo/engine/step.h"
#include "turbo/ops/batch.h"

namespace turbo {

// The sizes of a step's tables. They alone decide what is launched, so steps of one shape can share a graph.
struct StepShape {
  int sequences = 0;
  int tokens = 0;
  int samples = 0;
  int decoding = 0;  // as in Batch
  int longest = 0;
  int width = 1;

  static StepShape of(const Step& step);
  // Each token has a sample row.
  static StepShape decode(int size, int width = 1) { return {size, size * width, size * width, size, 0, width}; }

  bool operator==(const StepShape& other) const {
    return sequences == other.sequences && tokens == other.tokens && samples == other.samples &&
           decoding == other.decoding && longest == other.longest && width == other.width;
  }
};

// Views of the block, on the device or in its pinned staging.
struct StepTables {
  StepTables(const Tensor& block, const StepShape& shape, const Plan& plan);

  // The int32 values in a block that holds any step within the plan.
  static int64_t capacity(const Plan& plan);

  Tensor sequences;       // [sequences] BatchSequence
  Tensor token_ids;       // [tokens, 1]
  Tensor sample_rows;     // [samples] SampleRow
  Tensor sampled_tokens;  // [samples, 1]: the token whose logits each row takes
  Tensor states;          // [sequences, state_blocks]; absent if that is 0
  Tensor rope_shifts;     // [tokens] RopeShift; absent without multimodal RoPE
  // With an MTP head: what Accept fills in for it, over what the host knows.
  Tensor next_ids, last_tokens;
  // Likewise, the batch of its rounds: one token and one sample row for each sequence, or padding.
  struct {
    Tensor sequences, token_ids, sample_rows, rope_shifts;
  } rounds;
  // Two views of the rest of the block, where the page tables come first and the biases follow them.
  Tensor pages;
  Tensor biases;
};

// Where one of a step's sequences lies in the tables.
struct Placement {
  int first_token = 0;
  int sample_row = kPadding;  // its first
  int samples = 0;
  int logprobs = 0;
  int mask_row = kNoMask;  // masks lie in a buffer of their own, without gaps
  int slot = 0;
  int reported_drafts = 0;  // of its slot, which go back with its result
};

// Throws unless every count, token id, page and slot is within the plan, so that no kernel reads outside a buffer.
void validate(const Step& step, const Plan& plan, int token_limit);

// Writes a step into a block of host memory, padded up to `shape`, and a placement for each of its sequences.
// Returns how many of the block's values are in use.
int64_t write_tables(const Step& step, const StepShape& shape, const Plan& plan, const Tensor& block,
                     std::vector<Placement>& placements);

// Writes a slot's row of Sample::counts, [1, vocabulary] u16 in host memory.
void write_counts(const StepSequence& sequence, const Tensor& counts);

}  // namespace turbo
