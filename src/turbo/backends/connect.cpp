#include "turbo/backends/connect.h"

#include <cstdlib>
#include <set>

#include "turbo/backends/rehearsal.h"
#include "turbo/core/error.h"
#include "turbo/ops/host_transport.h"

namespace turbo {

void prepare_to_connect(const std::vector<int>& ordinals) {
  // Streams that share one of the card's queues run in turn, so one rank's collective would wait for ever for
  // another's.
  if (std::set(ordinals.begin(), ordinals.end()).size() < ordinals.size())
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
}

std::unique_ptr<Group> connect(const std::vector<Backend*>& backends, const ConnectOptions& options) {
  require(backends.size() >= 2, "a group needs two ranks or more, not ", backends.size());
  for (const Backend* backend : backends) {
    require(backend->kind() == backends[0]->kind(), "cannot connect ", backends[0]->name(), " with ", backend->name());
  }
  require<DeviceError>(backends[0]->kind() != BackendKind::cuda, "this build cannot connect several cards");
  auto group = std::make_unique<Group>(backends, make_host_transport(static_cast<int>(backends.size())));
  rehearse(*group, backends, {64}, options.deadline);
  return group;
}

}  // namespace turbo
