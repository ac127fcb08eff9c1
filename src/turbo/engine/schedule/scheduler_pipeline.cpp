// The part of the scheduler that deals decoding sequences into micro-batches, one for each stage of a pipeline to work
// on.
#include <algorithm>

#include "turbo/core/math.h"
#include "turbo/engine/schedule/scheduler.h"

namespace turbo {
namespace {

// Every micro-batch reads all the weights. So there are only about as many as keep the longest stage busy: more would
// queue there, and slow every stream.
int64_t micro_batches(const Plan& plan) {
  int64_t layers = 0, longest = 1;
  for (const StagePlan& stage : plan.stages) {
    layers += stage.layers.count;
    longest = std::max(longest, stage.layers.count);
  }
  return std::clamp<int64_t>((layers + longest / 2) / longest, 1, plan.steps_in_flight);
}

}  // namespace

// A pipeline's first stage needs the token that its last one samples, so there a sequence waits for its step to end.
bool Scheduler::can_decode(const Sequence& sequence) const {
  return sequence.will_decode() && !sequence.lacks_mask() && !(pipelined() && sequence.steps_in_flight > 0);
}

// Leaves those that have waited longest: an even part of the ready ones for each micro-batch that is not in flight, but
// no more than an even part of all. The second bound evens out micro-batches that have drifted apart.
void Scheduler::keep_micro_batch(std::vector<Sequence*>& ready) const {
  const int64_t count = micro_batches(plan_), waiting = ready.size();
  int64_t all = waiting, vacant = count;
  for (const Flight& flight : flights_) {
    all += flight.decodes;
    vacant -= flight.decodes > 0;
  }
  if (vacant == 0) return ready.clear();
  const auto earlier = [](const Sequence* first, const Sequence* second) {
    return first->last_step < second->last_step;
  };
  std::stable_sort(ready.begin(), ready.end(), earlier);
  ready.resize(std::min(ceil_div(waiting, vacant), ceil_div(all, count)));
}

}  // namespace turbo
