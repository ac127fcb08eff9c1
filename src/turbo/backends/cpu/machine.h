// How much of the machine this process may use. `root` is the folder that holds proc/ and sys/.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace turbo::cpu {

// The calling thread's affinity.
std::vector<int> allowed_cpus();

// The physical cores among `cpus`, within the quota of every cgroup that holds this process. At least 1.
int usable_cores(const std::vector<int>& cpus, const std::string& root = "");

// What could be allocated without swapping, within the limit of every cgroup that holds this process.
int64_t available_memory(const std::string& root = "");

}  // namespace turbo::cpu
