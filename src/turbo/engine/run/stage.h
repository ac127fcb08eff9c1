// A stage of a pipeline, and what a step carries from one stage to the next.
#pragma once

#include <vector>

#include "turbo/engine/step.h"

namespace turbo {

struct Relay {
  // [tokens, hidden] f32, from the stage before. It is that stage's pinned memory, which is reused only by the step
  // that takes this one's place in flight.
  Tensor residual{};
  // As the last stage, which alone samples, left them after some earlier step. The others take their sequences' next
  // tokens from these.
  std::vector<SlotState> slots{};
};

// A stage that has every layer is a whole executor. The others can only `run`.
class Stage : public Executor {
 public:
  // Runs its layers of a step, and waits for them. It renews the relay's residual, or if it is the last stage, its
  // slots. Only the last has results.
  virtual StepResult run(const Step& step, Relay& relay) = 0;
};

}  // namespace turbo
