#include "turbo/backends/cards.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "turbo/core/error.h"

namespace turbo {
namespace {

// The few numbers of cuda.h that are needed here, so that a CPU build needs no toolkit.
constexpr int kNoDevice = 100, kStubLibrary = 34;
constexpr int kHasWatchdog = 17, kMajor = 75, kMinor = 76;

bool exists(const std::string& path) { return access(path.c_str(), F_OK) == 0; }

class Driver {
 public:
  explicit Driver(void* library) : library_(library) {}

  template <class... Arguments>
  int try_call(const char* name, Arguments... arguments) const {
    void* function = dlsym(library_, name);
    require<DeviceError>(function, "the NVIDIA driver has no ", name, ": install version 525 or later");
    return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
  }

  void check(int status, const char* name) const {
    if (status == 0) return;
    const char* text = nullptr;
    try_call("cuGetErrorString", status, &text);
    fail<DeviceError>("the NVIDIA driver failed in ", name, ": ", text ? text : "unknown error", " (", status,
                      "). See whether nvidia-smi works; a driver that was just updated needs a reboot");
  }

  template <class... Arguments>
  void call(const char* name, Arguments... arguments) const {
    check(try_call(name, arguments...), name);
  }

  Card describe(int ordinal) const {
    int device = 0;
    call("cuDeviceGet", &device, ordinal);
    const auto attribute = [&](int which) {
      int value = 0;
      call("cuDeviceGetAttribute", &value, which, device);
      return value;
    };
    char name[256] = "", bus_id[32] = "";
    size_t bytes = 0;
    call("cuDeviceGetName", name, int{sizeof name}, device);
    call("cuDeviceGetPCIBusId", bus_id, int{sizeof bus_id}, device);
    call("cuDeviceTotalMem_v2", &bytes, device);
    // The driver limits kernels' run time on exactly the cards that drive a display.
    return {ordinal,
            name,
            bus_id,
            attribute(kMajor) * 10 + attribute(kMinor),
            static_cast<int64_t>(bytes),
            attribute(kHasWatchdog) != 0};
  }

 private:
  void* library_;
};

struct Library {
  const char* name;
  int oldest, newest;  // the architectures that run it
};
constexpr Library kLibraries[] = {{"sm_90a", 90, 90}, {"sm_80", 80, 9999}, {"sm_75", 75, 9999}, {"sm_70", 70, 9999}};

}  // namespace

CardSearch find_cards() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible && (*visible == '\0' || *visible == '-')) return {{}, "CUDA_VISIBLE_DEVICES hides every card", false};
  // The kernel's driver shows this only where a card has been passed in, in a container too.
  const bool has_card = exists("/dev/nvidiactl");

  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NODELETE);
  if (!library) return {{}, "no NVIDIA driver is installed (libcuda.so.1 was not found)", has_card};
  const Driver driver(library);
  try {
    const int status = driver.try_call("cuInit", 0u);
    if (status == kStubLibrary) return {{}, "libcuda.so.1 is the toolkit's stub, not an NVIDIA driver", has_card};
    if (status == kNoDevice && visible) {
      return {{}, concat("CUDA_VISIBLE_DEVICES=", visible, " names no card of this machine"), has_card};
    }
    if (status == kNoDevice) return {{}, "the NVIDIA driver finds no card", false};
    driver.check(status, "cuInit");

    int version = 0, count = 0;
    driver.call("cuDriverGetVersion", &version);
    require<DeviceError>(version >= 12000, "the NVIDIA driver supports CUDA ", version / 1000, ".", version % 1000 / 10,
                         ", and turbo needs CUDA 12: install driver 525 or later");
    driver.call("cuDeviceGetCount", &count);
    CardSearch search;
    for (int ordinal = 0; ordinal < count; ++ordinal) search.cards.push_back(driver.describe(ordinal));
    if (count == 0) search.problem = "the NVIDIA driver finds no card";
    return search;
  } catch (const DeviceError& error) {
    return {{}, error.what(), true};
  }
}

std::string choose_cuda_library(const Card& card, const std::string& folder, const std::string& cap) {
  require<DeviceError>(card.architecture >= 70, card.name, " is sm_", card.architecture,
                       ", and turbo needs tensor cores: sm_70 (V100) or later. The CPU works with device=\"cpu\"");
  const auto* first = std::begin(kLibraries);
  if (!cap.empty()) {
    first = std::find_if(first, std::end(kLibraries),
                         [&](const Library& library) { return cap == library.name || cap + "a" == library.name; });
    require<DeviceError>(first != std::end(kLibraries), "TURBO_ARCH: expected sm_70, sm_75, sm_80 or sm_90a, found '",
                         cap, "'");
  }
  const char* best = nullptr;
  for (const auto* library = first; library != std::end(kLibraries); ++library) {
    if (card.architecture < library->oldest || card.architecture > library->newest) continue;
    const std::string path = concat(folder, "/libturbo_cuda_", library->name, ".so");
    if (exists(path)) return path;
    if (!best) best = library->name;
  }
  fail<DeviceError>("this build of turbo has no CUDA library for ", card.name, " (sm_", card.architecture, ")",
                    cap.empty() ? "" : " under TURBO_ARCH=", cap,
                    ". Install it again with `pip install . -C cmake.define.TURBO_CUDA_ARCHS=", best,
                    "`, or use the CPU with device=\"cpu\"");
}

}  // namespace turbo
