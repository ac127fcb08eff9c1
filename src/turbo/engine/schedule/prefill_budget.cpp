#include "turbo/engine/schedule/prefill_budget.h"

#include <algorithm>
#include <cmath>

#include "turbo/core/math.h"

namespace turbo {
namespace {

// About the depth at which a token's attention costs as much as its products with the weights.
constexpr int kCostDoublingDepth = 32768;
// About what a step costs whatever it holds, in prompt tokens: a pass over the weights, and its launches.
constexpr int kStepOverhead = 128;
// A card's large products take tokens in tiles of this many, or in pairs of them. One token costs as much as a tile.
constexpr int kTileTokens = 128, kPairTokens = 2 * kTileTokens;

// A budget is in tokens at depth 0. Deeper ones cost more, so chunks shrink and a step's time stays bounded.
int64_t token_cost(const Prefill& prefill) { return 1 + prefill.start / kCostDoublingDepth; }

// No prompt of a step has its first token before the step ends, and each further step delays the rest of the burst by
// its overhead. The mean wait is least when a step takes sqrt(2 x overhead x what is left).
int64_t burst_budget(int64_t burst, int decoding) {
  const auto best = static_cast<int64_t>(std::sqrt(2. * kStepOverhead * burst));
  return (best + decoding + kPairTokens / 2) / kPairTokens * kPairTokens - decoding;
}

// A chunk of several tiles makes room for the decoding tokens, which would otherwise start another.
int64_t in_whole_tiles(int64_t chunk, int decoding) {
  return chunk < 2 * kTileTokens ? chunk : chunk - (chunk + decoding) % kTileTokens;
}

// A prompt is short if it fits in a busy chunk. Only a burst of those makes streams wait for more than one such chunk.
int64_t step_budget(const std::vector<Prefill>& prefills, const Plan& plan, const StepLoad& load) {
  const int64_t full = std::min<int64_t>(plan.prefill_chunk - load.encoded, plan.step_tokens - load.decoding);
  int64_t burst = 0;
  for (const Prefill& prefill : prefills) {
    if (prefill.remaining * token_cost(prefill) <= plan.busy_prefill_chunk) {
      burst += prefill.reach * token_cost(prefill);
    } else if (prefill.reach > 0 && !load.busy) {
      return full;
    }
  }
  const int64_t least = plan.busy_prefill_chunk - (load.busy ? load.encoded : 0);
  return std::min(full, std::max(in_whole_tiles(least, load.decoding), burst_budget(burst, load.decoding)));
}

// Lengthens a chunk, and returns what that cost.
int64_t lengthen(int& chunk, const Prefill& prefill, int64_t budget) {
  const int64_t tokens = std::min<int64_t>(prefill.reach - chunk, ceil_div(budget, token_cost(prefill)));
  chunk += static_cast<int>(tokens);
  return std::min(budget, tokens * token_cost(prefill));
}

}  // namespace

int64_t encoder_share(const Plan& plan, bool busy) { return (busy ? plan.busy_prefill_chunk : plan.prefill_chunk) / 2; }

// Oldest first, except that prompts much shorter than the oldest may overtake it with up to half of the budget.
std::vector<int> choose_chunks(const std::vector<Prefill>& prefills, const Plan& plan, const StepLoad& load) {
  std::vector<int> chunks(prefills.size());
  const int64_t budget = step_budget(prefills, plan, load);
  int64_t spent = 0;
  for (size_t i = 0; i < prefills.size(); ++i) {
    const bool overtakes = prefills[i].remaining <= prefills.front().remaining / 2;
    if (overtakes) spent += lengthen(chunks[i], prefills[i], budget / 2 - spent);
  }
  for (size_t i = 0; i < prefills.size(); ++i) spent += lengthen(chunks[i], prefills[i], budget - spent);
  return chunks;
}

}  // namespace turbo
