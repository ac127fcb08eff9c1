#include "turbo/backends/nccl/connect.h"

#include <sys/statvfs.h>

#include <algorithm>

#include "turbo/backends/nccl/device_code.h"
#include "turbo/backends/nccl/environment.h"
#include "turbo/backends/nccl/join.h"
#include "turbo/backends/nccl/transport.h"
#include "turbo/backends/rehearsal.h"
#include "turbo/core/error.h"

namespace turbo::nccl {
namespace {

constexpr int kSharingVersion = 23000;

void check_suitable(const Library& library, const std::vector<Card>& cards, const std::vector<int>& ordinals) {
  for (const int ordinal : ordinals) {
    require<DeviceError>(ordinal >= 0 && ordinal < static_cast<int>(cards.size()), "there is no card ", ordinal, ": ",
                         cards.size(), " are visible, numbered from 0");
    const Card& card = cards[ordinal];
    require<DeviceError>(!lacks_code_for(library.path, card.architecture), library.name(), " (", library.path,
                         ") has no code for ", card.name, " (sm_", card.architecture,
                         "). torch installs such a build, for CUDA 13, over the one for CUDA 12: put that back with ",
                         kReinstall, ", or set TURBO_NCCL to the path of a libnccl.so.2 for this card");
  }
  require<DeviceError>(!share_a_card(ordinals) || library.version >= kSharingVersion,
                       "ranks that share a card need NCCL 2.30 or later, and ", library.path, " is ", library.name(),
                       ". Give each rank a card of its own, or upgrade with ", kReinstall);
}

bool mentions(const std::string& message, const char* text) { return message.find(text) != std::string::npos; }

// NCCL's result codes say little, so the cause is told from its words.
std::string remedy(const std::string& message, bool shared_card) {
  if (mentions(message, "/dev/shm") || mentions(message, "shared memory segment")) {
    struct statvfs shm;
    const int64_t free = statvfs("/dev/shm", &shm) == 0 ? shm.f_bavail * shm.f_frsize : 0;
    return concat("NCCL needs shared memory, and /dev/shm has ", format_bytes(free),
                  " free: start the container with --shm-size=1g or --ipc=host");
  }
  if (mentions(message, "driver version is insufficient") || mentions(message, "no kernel image")) {
    return concat("This NCCL was built for a newer driver or card: install the one for CUDA 12 with ", kReinstall);
  }
  if (shared_card) {
    return "Ranks that share a card need NCCL_MULTI_RANK_GPU_ENABLE=1 and CUDA_DEVICE_MAX_CONNECTIONS=32 before the "
           "process first uses CUDA: set them in its environment. NCCL_DEBUG=INFO tells more";
  }
  return "Peer access between cards is often advertised but broken, by the IOMMU or by PCIe ACS: set "
         "NCCL_P2P_DISABLE=1, or turn those off in the BIOS. NCCL_DEBUG=INFO tells more";
}

int64_t least_free_bytes(const std::vector<Backend*>& backends) {
  int64_t least = INT64_MAX;
  for (Backend* backend : backends) least = std::min(least, backend->free_bytes());
  return least;
}

}  // namespace

std::unique_ptr<Group> connect_cards(const std::vector<Backend*>& backends, const std::vector<Card>& cards,
                                     const ConnectOptions& options) {
  require(options.ordinals.size() == backends.size(), backends.size(), " ranks were given ", options.ordinals.size(),
          " cards");
  set_environment(options.ordinals);
  const Library library = open_library(options.nccl_paths);
  check_suitable(library, cards, options.ordinals);

  const int64_t free_bytes = least_free_bytes(backends);
  try {
    auto group = std::make_unique<Group>(backends, make_transport(library, join(library, backends, options.deadline)));
    // NCCL has protocols of its own for small, middling and large tensors, and broken links often pass the first.
    rehearse(*group, backends, {64, 16 << 10, 1 << 20}, options.deadline);
    return group;
  } catch (const DeviceError& error) {
    const std::string message = error.what();
    if (mentions(message, "out of memory") || mentions(message, "Failed to CUDA")) {
      fail<OutOfMemoryError>(message, ". The fullest card had ", format_bytes(free_bytes),
                             " free for NCCL's buffers: see with nvidia-smi what else holds its memory");
    }
    fail<DeviceError>(message, ". ", remedy(message, share_a_card(options.ordinals)));
  }
}

}  // namespace turbo::nccl
