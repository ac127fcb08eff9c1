// The plan's choices of what goes where, without the advice that goes with a refusal.
#pragma once

#include "turbo/engine/plan/plan.h"

namespace turbo {

// Splits the layers, places the embedding and the encoder, and lowers the settings that were left out until it fits.
// If it cannot fit, the plan has the sizes of the last attempt, and its refusal gives the cause.
Plan fit_plan(const ModelSpec& spec, const Settings& settings, const DeviceDescription& device);

}  // namespace turbo
