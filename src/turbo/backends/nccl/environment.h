// NCCL and the driver take their settings from the environment, and read most of them once in a process's life.
#pragma once

#include <vector>

namespace turbo::nccl {

bool share_a_card(const std::vector<int>& ordinals);

// For ranks on these cards. What the user has set is kept, unless it would take NCCL off loopback or make it return
// before its work is enqueued.
void set_environment(const std::vector<int>& ordinals);

}  // namespace turbo::nccl
