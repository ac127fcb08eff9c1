// The plan's part for speculation: how many drafts a step may verify, and what they are thought to cost.
#pragma once

#include <optional>
#include <vector>

#include "turbo/models/spec.h"
#include "turbo/ops/footprint.h"

namespace turbo {

enum class DraftSource { none, ngram, mtp };

struct DraftPlan {
  DraftSource source = DraftSource::none;
  int most = 0;        // for a sequence, in a step
  bool fixed = false;  // there are always that many, if there is room, whatever they gain
  int tokens = 0;      // the most in a step that verifies, each of which is sampled
  // Ascending. A step that verifies is padded to a graph with one of these numbers of tokens for each sequence.
  std::vector<int> graph_widths{};
  // Estimates, in units of the time that reading the weights takes.
  double token_cost = 0;  // of one more token in a step, with or without speculation
  double round_cost = 0;  // of a round of the MTP head
};

// All that the spec alone decides. `count` is the number of drafts, if that was given.
// Throws Error for a count that makes no sense, and ModelError if the model lacks the head.
DraftPlan plan_drafts(const ModelSpec& spec, BackendKind kind, DraftSource source, std::optional<int> count);

// From the bytes of the head's weights, and of those that a plain step reads.
double round_cost(int64_t head_bytes, int64_t step_bytes);

// Adds what depends on the batch.
DraftPlan sized_for(DraftPlan plan, int max_batch_size, bool graphs);

}  // namespace turbo
