// The start-up check: each kernel that a model could run is first compared with the reference, on a small case.
#pragma once

#include <vector>

#include "turbo/check/cases.h"
#include "turbo/engine/plan/plan.h"

namespace turbo {

// For check::require_cases. An op comes after those that its cases rely on.
std::vector<check::Case> start_up_cases(const ModelSpec& spec, const Plan& plan, BackendKind kind);

}  // namespace turbo
