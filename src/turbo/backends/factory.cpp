#include "turbo/backends/factory.h"

#include <dlfcn.h>

#include <cstdlib>

#include "turbo/backends/cpu/backend.h"
#include "turbo/backends/cpu/machine.h"
#include "turbo/backends/cuda_entry.h"
#include "turbo/core/error.h"
#include "turbo/ops/reference/backend.h"

namespace turbo {
namespace {

std::unique_ptr<Backend> open_cuda(const BackendOptions& options) {
  const CardSearch search = find_cards();
  require<DeviceError>(!search.cards.empty(), "no GPU can be used: ", search.problem);
  require<DeviceError>(options.ordinal >= 0 && options.ordinal < static_cast<int>(search.cards.size()),
                       "there is no card ", options.ordinal, ": ", search.cards.size(),
                       " are visible, numbered from 0");
  const char* cap = std::getenv("TURBO_ARCH");
  const std::string path = choose_cuda_library(search.cards[options.ordinal], options.library_folder, cap ? cap : "");

  // Never closed: the CUDA runtime inside it keeps threads and exit handlers.
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) fail<DeviceError>("cannot open turbo's CUDA library: ", dlerror());
  const auto open = reinterpret_cast<decltype(&turbo_open_cuda)>(dlsym(library, "turbo_open_cuda"));
  std::unique_ptr<Backend> backend(open ? open(TURBO_BUILD_ID, &options) : nullptr);
  require<DeviceError>(backend != nullptr, path, " belongs to another build of turbo: install turbo again");
  return backend;
}

}  // namespace

std::unique_ptr<Backend> open_backend(const BackendOptions& options) {
  switch (options.kind) {
    case BackendKind::reference: return make_reference_backend(options.checks);
    case BackendKind::cpu: return make_cpu_backend(options.threads, options.checks);
    case BackendKind::cuda: return open_cuda(options);
  }
  fail("unknown kind of back end");
}

int default_cpu_threads() { return default_threads(); }

int64_t free_host_bytes() { return cpu::available_memory(); }

}  // namespace turbo
