// The one place that names the back ends.
#pragma once

#include <memory>
#include <string>

#include "turbo/backends/cards.h"
#include "turbo/ops/backend.h"

namespace turbo {

struct BackendOptions {
  BackendKind kind = BackendKind::cpu;
  Checks checks = Checks::off;
  int threads = 1;             // CPU
  int ordinal = 0;             // CUDA
  std::string library_folder;  // CUDA: holds libturbo_cuda_sm_*.so
  std::string tuning_folder;   // CUDA: where tuning results are kept; empty for nowhere
};

// A card gets the newest library that it can run, up to TURBO_ARCH. Throws DeviceError with the remedy.
std::unique_ptr<Backend> open_backend(const BackendOptions& options);

// The cores that this process may use.
int default_cpu_threads();
// The host memory that this process could still take, within its container's limit.
int64_t free_host_bytes();

}  // namespace turbo
