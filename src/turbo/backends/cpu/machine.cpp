#include "turbo/backends/cpu/machine.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <set>
#include <sstream>

#include "turbo/core/math.h"

namespace turbo::cpu {
namespace {

// The file's first number, or the one after `skip` others. A missing file or the word "max" gives none.
std::optional<int64_t> read_number(const std::string& path, int skip = 0) {
  std::ifstream file(path);
  int64_t number = 0;
  for (int i = 0; i <= skip; ++i) file >> number;
  return file ? std::optional(number) : std::nullopt;
}

// From a file whose lines are a name and a number.
std::optional<int64_t> read_field(const std::string& path, const std::string& name) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    std::string word;
    int64_t number = 0;
    if (words >> word >> number && word == name) return number;
  }
  return std::nullopt;
}

// The folders of this process's cgroup and of its ancestors, in version 2 and in version 1's tree for `controller`.
// Some may not exist, since a container often sees its own cgroup at the top of the tree.
std::vector<std::string> cgroup_folders(const std::string& root, const std::string& controller) {
  std::vector<std::string> folders;
  std::ifstream file(root + "/proc/self/cgroup");
  for (std::string id, controllers, path;
       std::getline(file, id, ':') && std::getline(file, controllers, ':') && std::getline(file, path);) {
    if (!controllers.empty() && ("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
    const std::string top = root + "/sys/fs/cgroup/" + (controllers.empty() ? "" : controller);
    for (size_t slash; (slash = path.rfind('/')) != std::string::npos; path.erase(slash)) folders.push_back(top + path);
    folders.push_back(top);
  }
  return folders;
}

std::optional<int64_t> core_quota(const std::string& folder) {
  auto quota = read_number(folder + "/cpu.max"), period = read_number(folder + "/cpu.max", 1);
  if (!quota) {
    quota = read_number(folder + "/cpu.cfs_quota_us");
    period = read_number(folder + "/cpu.cfs_period_us");
  }
  if (quota.value_or(0) <= 0 || period.value_or(0) <= 0) return std::nullopt;
  return ceil_div(*quota, *period);
}

// A cgroup's usage counts the page cache, a checkpoint that was just read included, but that gives way.
std::optional<int64_t> memory_left(const std::string& folder) {
  const bool version_1 = read_number(folder + "/memory.limit_in_bytes").has_value();
  const auto limit = read_number(folder + (version_1 ? "/memory.limit_in_bytes" : "/memory.max"));
  if (!limit) return std::nullopt;
  int64_t used = read_number(folder + (version_1 ? "/memory.usage_in_bytes" : "/memory.current")).value_or(0);
  for (const std::string cache : {"active_file", "inactive_file"}) {
    used -= read_field(folder + "/memory.stat", version_1 ? "total_" + cache : cache).value_or(0);
  }
  return *limit - std::clamp<int64_t>(used, 0, *limit);
}

}  // namespace

std::vector<int> allowed_cpus() {
  cpu_set_t sets[8] = {};  // as many CPUs as Linux supports
  std::vector<int> cpus;
  if (sched_getaffinity(0, sizeof sets, sets) != 0) return cpus;
  for (int cpu = 0; cpu < static_cast<int>(8 * sizeof sets); ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof sets, sets)) cpus.push_back(cpu);
  }
  return cpus;
}

int usable_cores(const std::vector<int>& cpus, const std::string& root) {
  std::set<int64_t> cores;  // each by its first hardware thread
  for (int cpu : cpus) {
    const std::string folder = root + "/sys/devices/system/cpu/cpu" + std::to_string(cpu);
    cores.insert(read_number(folder + "/topology/thread_siblings_list").value_or(cpu));
  }
  int64_t count = std::max<int64_t>(cores.size(), 1);
  for (const std::string& folder : cgroup_folders(root, "cpu")) {
    count = std::min(count, core_quota(folder).value_or(count));
  }
  return static_cast<int>(count);
}

int64_t available_memory(const std::string& root) {
  const auto kib = read_field(root + "/proc/meminfo", "MemAvailable:");
  int64_t bytes = kib ? *kib * 1024 : int64_t{sysconf(_SC_AVPHYS_PAGES)} * sysconf(_SC_PAGESIZE);
  for (const std::string& folder : cgroup_folders(root, "memory")) {
    bytes = std::min(bytes, memory_left(folder).value_or(bytes));
  }
  return bytes;
}

}  // namespace turbo::cpu
