#pragma once

#include "turbo/backends/nccl/library.h"
#include "turbo/ops/communicator.h"

namespace turbo::nccl {

// Takes over the ranks' communicators.
std::unique_ptr<Transport> make_transport(const Library& library, const std::vector<Comm>& comms);

}  // namespace turbo::nccl
