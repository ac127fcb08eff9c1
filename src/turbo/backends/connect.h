// Joins back ends into a group: through NCCL on cards, and through plain memory on the host.
#pragma once

#include "turbo/ops/communicator.h"

namespace turbo {

struct ConnectOptions {
  std::vector<int> ordinals;  // CUDA: each rank's card; one may repeat
  // CUDA: where libnccl.so.2 may be, as files or folders. TURBO_NCCL overrides them, and the loader's search follows.
  std::vector<std::string> nccl_paths;
  std::chrono::milliseconds deadline = std::chrono::minutes(2);  // for joining, and again for the first collectives
};

// Sets what the driver must find in the environment for ranks on these cards, which matters only if they share one.
// Call it before the back ends are opened, and if possible before the process first looks for cards.
void prepare_to_connect(const std::vector<int>& ordinals);

// Two or more back ends of one kind, which need not be prepared, and which no other thread drives meanwhile.
// Each collective is tried against known answers, after which NCCL holds all the memory that it will take, and the
// back ends' allocators are as they were. Throws DeviceError with the remedy, or OutOfMemoryError.
std::unique_ptr<Group> connect(const std::vector<Backend*>& backends, const ConnectOptions& options);

}  // namespace turbo
