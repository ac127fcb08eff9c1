#pragma once

#include <chrono>

#include "turbo/backends/nccl/library.h"
#include "turbo/ops/backend.h"

namespace turbo::nccl {

// Makes a communicator for each back end. NCCL cannot be called off while it does so: after a failure or the deadline,
// the threads that it still holds are left behind, and no longer touch the back ends.
std::vector<Comm> join(const Library& library, const std::vector<Backend*>& backends,
                       std::chrono::milliseconds deadline);

}  // namespace turbo::nccl
