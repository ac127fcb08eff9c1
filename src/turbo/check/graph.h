#pragma once

#include "turbo/ops/backend.h"

namespace turbo::check {

OpLimits replay_limits();

// Runs some decode steps with changing tables, both as a graph and op by op. They must agree in every bit.
double compare_replay(Backend& backend);

}  // namespace turbo::check
