#include "turbo/backends/nccl/environment.h"

#include <cstdlib>
#include <cstring>
#include <set>

namespace turbo::nccl {
namespace {

void suggest(const char* name, const char* value) { setenv(name, value, 0); }

// Other threads may be reading the environment, so it is written only if it must change.
void insist(const char* name, const char* value) {
  const char* now = std::getenv(name);
  if (!now || std::strcmp(now, value) != 0) setenv(name, value, 1);
}

}  // namespace

bool share_a_card(const std::vector<int>& ordinals) {
  return std::set<int>(ordinals.begin(), ordinals.end()).size() < ordinals.size();
}

void set_environment(const std::vector<int>& ordinals) {
  insist("NCCL_SOCKET_IFNAME", "lo");
  insist("NCCL_IB_DISABLE", "1");
  insist("NCCL_NET_PLUGIN", "none");
  insist("NCCL_RAS_ENABLE", "0");
  for (const char* name : {"NCCL_COMM_ID", "NCCL_NET", "NCCL_OOB_NET_ENABLE", "NCCL_COMM_BLOCKING"}) unsetenv(name);

  // NCCL must take all its memory before the plan is made: so none at a graph's capture, and none when a new size of
  // tensor first makes it choose another algorithm.
  suggest("NCCL_GRAPH_REGISTER", "0");
  if (!share_a_card(ordinals)) return suggest("NCCL_RUNTIME_CONNECT", "0");
  suggest("NCCL_ALGO", "Ring");

  // The ranks' kernels wait for one another, so all must fit on the card at once, and none may queue behind another.
  suggest("NCCL_MULTI_RANK_GPU_ENABLE", "1");
  suggest("NCCL_MAX_CTAS", "2");
  suggest("NCCL_NVLS_ENABLE", "0");
  suggest("CUDA_DEVICE_MAX_CONNECTIONS", "32");
}

}  // namespace turbo::nccl
