// Verification hides a wrong MTP head, which only costs time. This shows the head's own logits, for tests to check.
#pragma once

#include <vector>

#include "turbo/engine/plan/plan.h"
#include "turbo/ops/backend.h"
#include "turbo/weights/source.h"

namespace turbo {

struct DraftProbe {
  std::vector<int32_t> tokens;  // the two greedy ones after the prompt, and then the head's drafts
  std::vector<float> logits;    // [drafts, vocabulary]
};

// For a plan of one rank that drafts with the head. The prompt is prefilled in the plan's chunks.
DraftProbe probe_drafts(Backend& backend, const ModelSpec& spec, const Plan& plan, WeightSource& source,
                        const std::vector<int32_t>& prompt);

}  // namespace turbo
