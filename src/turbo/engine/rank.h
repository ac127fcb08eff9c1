// A rank: one device with its share of the model, which runs the scheduler's steps.
#pragma once

#include <memory>

#include "turbo/engine/plan.h"
#include "turbo/engine/step.h"
#include "turbo/ops/backend.h"
#include "turbo/weights/source.h"

namespace turbo {

// Allocates all that the plan counts, loads the weights, warms up and captures the graphs. Nothing is allocated later.
// `source` is read on this thread, and not after the return. A plan that does not fit is an OutOfMemoryError.
std::unique_ptr<Executor> load_rank(std::unique_ptr<Backend> backend, const ModelSpec& spec, const Plan& plan,
                                    WeightSource& source);

}  // namespace turbo
