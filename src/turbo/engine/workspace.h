// Every buffer of a rank but its weights, its cache and the back end's scratch. The plan builds one whose buffers are
// only counted, so what it says is what a rank allocates.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "turbo/engine/plan/plan.h"
#include "turbo/models/decoder.h"

namespace turbo {

struct Workspace {
  using Allocate = std::function<Buffer(const std::string& name, DType, int64_t rows, int64_t columns, Memory)>;

  // The pinned memory of one step in flight.
  struct Staging {
    Buffer tables, copies, masks, chosen, best, slots, pixels, residual;
  };

  // Of the plan, it reads `limits`, `max_batch_size`, `drafts`, `state_blocks`, `steps_in_flight`, `images` and `tp`.
  // Rank 0, which samples or hands the residual to the next stage, has the most.
  Workspace(const Plan& plan, int rank, const Decoder& decoder, DType activation, const Allocate& allocate);

  Activations activations() const { return {*residual, *normed, *inner, *queries, *gathered, *drafting}; }

  Buffer residual, normed, inner, queries, gathered, drafting;
  Buffer tables;                 // the block of StepTables
  Buffer copies;                 // of CopyBlocks: a step's restores, then its saves
  Buffer positions, cache_rows;  // of Batch
  Buffer slots;                  // of BeginStep and Accept
  // With several ranks, [samples, Needs::logit_columns] f32; on rank 0 there follow as many rows for each other rank.
  Buffer logit_shares;
  Buffer logits;                       // [samples, vocabulary] f32
  Buffer masks, counts, chosen, best;  // of Sample
  // The encoder shares the activations above, and has these to itself, since they outlast a step.
  VisionBuffers vision;
  Buffer embeddings;          // [ImagePlan::stored_tokens, hidden] f32
  int64_t encoder_bytes = 0;  // of those two
  std::vector<Staging> staging;
  std::vector<Buffer> staged_counts;  // a pinned row of `counts` for each slot
};

}  // namespace turbo
