// The ranks that share each layer of a model, or of one stage of it, as one executor.
#pragma once

#include <memory>
#include <vector>

#include "turbo/check/cases.h"
#include "turbo/engine/plan/plan.h"
#include "turbo/engine/run/stage.h"
#include "turbo/ops/communicator.h"
#include "turbo/weights/source.h"

namespace turbo {

// A back end for each rank, and what connects them.
struct Devices {
  Devices() = default;
  explicit Devices(std::unique_ptr<Backend> only) { backends.push_back(std::move(only)); }
  Devices(Devices&&) = default;
  ~Devices();  // on any thread

  std::vector<std::unique_ptr<Backend>> backends;
  std::unique_ptr<Group> group;          // none for a lone rank
  bool share_a_card = false;             // with one another, or with another stage's
  std::vector<check::Subject> subjects;  // each distinct device, for the start-up check
};

// Checks the kernels that the model needs: a wrong one is a DeviceError.
// Then allocates all that the plan counts, loads the weights, warms up and captures the graphs.
// Nothing is allocated later. `source` is read on this thread, and not after the return.
// A plan that does not fit is an OutOfMemoryError.
std::unique_ptr<Stage> load_team(Devices devices, const ModelSpec& spec, const Plan& plan, WeightSource& source,
                                 int stage = 0);

}  // namespace turbo
