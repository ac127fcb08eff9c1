#include "turbo/backends/connect.h"

#include "turbo/backends/nccl/connect.h"
#include "turbo/backends/nccl/environment.h"
#include "turbo/backends/rehearsal.h"
#include "turbo/core/error.h"
#include "turbo/ops/host_transport.h"

namespace turbo {

void prepare_to_connect(const std::vector<int>& ordinals) {
  if (ordinals.size() > 1) nccl::set_environment(ordinals);
}

std::unique_ptr<Group> connect(const std::vector<Backend*>& backends, const ConnectOptions& options) {
  require(backends.size() >= 2, "a group needs two ranks or more, not ", backends.size());
  for (const Backend* backend : backends) {
    require(backend->kind() == backends[0]->kind(), "cannot connect ", backends[0]->name(), " with ", backend->name());
  }
  if (backends[0]->kind() == BackendKind::cuda) return nccl::connect_cards(backends, find_cards().cards, options);
  auto group = std::make_unique<Group>(backends, make_host_transport(static_cast<int>(backends.size())));
  rehearse(*group, backends, {64}, options.deadline);
  return group;
}

}  // namespace turbo
