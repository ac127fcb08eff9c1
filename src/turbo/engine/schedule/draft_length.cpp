#include "turbo/engine/schedule/draft_length.h"

#include <cmath>

namespace turbo {
namespace {

// Of a step with any drafts at all. It also keeps a gain that is too small to be sure of from being tried.
constexpr double kFixedCost = 0.05;

}  // namespace

std::vector<int> choose_draft_lengths(const std::vector<Prospect>& prospects, const DraftPlan& plan, bool made) {
  const int count = static_cast<int>(prospects.size());
  const double plain_cost = 1 + plan.token_cost * count;
  const double least_chance = plan.fixed ? 0 : plan.token_cost * count / plain_cost;  // that pays for its own token
  std::vector<int> lengths(count), best(count);
  double yield = count, best_rate = count / plain_cost;
  int tokens = count;
  for (int length = 1; length <= plan.most && count * (1 + length) <= plan.tokens; ++length) {
    for (int i = 0; i < count; ++i) {
      const double chance = std::pow(prospects[i].chance, prospects[i].unseen + length);
      if (length > prospects[i].most || chance < least_chance) continue;
      ++lengths[i];
      ++tokens;
      yield += chance;
    }
    const int run = plan.graph_widths.empty() ? tokens : count * (1 + length);
    const double rounds = made ? 0 : length * plan.round_cost * plain_cost;
    const double rate = yield / (1 + kFixedCost + plan.token_cost * run + rounds);
    if (rate <= best_rate && !plan.fixed) continue;
    best_rate = rate;
    best = lengths;
  }
  return best;
}

}  // namespace turbo
