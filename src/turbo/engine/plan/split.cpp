#include "turbo/engine/plan/split.h"

#include <algorithm>

namespace turbo {
namespace {

// The split whose stages' costs, combined, are least.
template <class Combine>
Split cheapest(int layers, int stages, const StageMeasure& cost, Combine combine) {
  // [stage][end]: the best for the stages up to that one, if its layers stop at `end`.
  struct Best {
    double cost = 0;
    int first = 0;  // of that stage's layers
  };
  std::vector<std::vector<Best>> best(stages, std::vector<Best>(layers + 1));
  for (int end = 1; end <= layers; ++end) best[0][end].cost = cost(0, {0, end});
  for (int stage = 1; stage < stages; ++stage) {
    const int last_end = layers - (stages - 1 - stage);
    for (int end = stage + 1 == stages ? layers : stage + 1; end <= last_end; ++end) {
      for (int first = stage; first < end; ++first) {
        const double total = combine(best[stage - 1][first].cost, cost(stage, {first, end - first}));
        if (first == stage || total < best[stage][end].cost) best[stage][end] = {total, first};
      }
    }
  }
  Split split(stages);
  for (int stage = stages - 1, end = layers; stage >= 0; end = best[stage--][end].first) {
    split[stage] = {best[stage][end].first, end - best[stage][end].first};
  }
  return split;
}

}  // namespace

Split roomiest_split(int layers, int stages, const StageMeasure& pages) {
  const auto cost = [&pages](int stage, Range run) { return -pages(stage, run); };
  return cheapest(layers, stages, cost, [](double one, double other) { return std::max(one, other); });
}

// Unlike the longest time, the sum of the squares also evens out the stages that are not the slowest.
Split evenest_split(int layers, int stages, const StageMeasure& time) {
  const auto cost = [&time](int stage, Range run) {
    const double each = time(stage, run);
    return each * each;
  };
  return cheapest(layers, stages, cost, std::plus());
}

}  // namespace turbo
