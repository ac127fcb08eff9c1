#pragma once

#include "turbo/ops/communicator.h"

namespace turbo {

// Runs each collective on tensors of each of these sizes, in values, and throws DeviceError for a wrong answer or a
// stall. It takes nothing from the back ends' allocators.
void rehearse(Group& group, const std::vector<Backend*>& backends, const std::vector<int64_t>& sizes,
              std::chrono::milliseconds deadline);

}  // namespace turbo
