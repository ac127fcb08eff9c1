#pragma once

#include "turbo/ops/communicator.h"

namespace turbo {

// For back ends whose memory is the host's, and whose work is done as it is enqueued.
std::unique_ptr<Transport> make_host_transport(int ranks);

}  // namespace turbo
