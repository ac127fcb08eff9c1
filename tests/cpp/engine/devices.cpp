#include "engine/devices.h"

#include <cstdlib>
#include <filesystem>

#include "support/backends.h"
#include "turbo/backends/connect.h"
#include "turbo/backends/nccl/library.h"
#include "turbo/core/error.h"

namespace turbo::test {
namespace {

// Ranks may share a card in a later test, and the driver and NCCL read these only once.
[[maybe_unused]] const int kSharing =
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0) + setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", 0);

}  // namespace

std::string why_unavailable(const Ranks& ranks) {
  const std::string why = why_unavailable(ranks.kind);
  if (!why.empty() || ranks.kind != BackendKind::cuda || ranks.count == 1) return why;
  try {
    nccl::open_library({});
  } catch (const DeviceError& error) {
    return error.what();
  }
  return "";
}

Devices open_devices(const Ranks& ranks, Checks checks) {
  Devices devices;
  const bool on_cards = ranks.kind == BackendKind::cuda;
  const bool too_few = on_cards && static_cast<int>(find_cards().cards.size()) < ranks.count;
  devices.share_a_card = too_few || (on_cards && ranks.stages > 1);
  BackendOptions options;
  options.kind = ranks.kind;
  options.checks = checks;
  options.threads = ranks.count * ranks.stages == 1 ? 2 : 1;
  options.library_folder = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  ConnectOptions connection;
  std::vector<Backend*> opened;
  for (int rank = 0; rank < ranks.count; ++rank) {
    options.ordinal = connection.ordinals.emplace_back(too_few ? 0 : rank);
    opened.push_back(devices.backends.emplace_back(open_backend(options)).get());
  }
  if (ranks.count > 1) devices.group = connect(opened, connection);
  return devices;
}

Devices open_devices(const Ranks& ranks) {
  return open_devices(ranks, checks_from_environment() == Checks::separate ? Checks::separate : Checks::on);
}

std::vector<Devices> open_stages(const Ranks& ranks) {
  std::vector<Devices> stages;
  for (int stage = 0; stage < ranks.stages; ++stage) stages.push_back(open_devices(ranks));
  return stages;
}

}  // namespace turbo::test
