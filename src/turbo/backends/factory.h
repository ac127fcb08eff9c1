// The one place that names the back ends.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "turbo/ops/backend.h"

namespace turbo {

struct Card {
  int ordinal = 0;  // among those that CUDA_VISIBLE_DEVICES leaves
  std::string name;
  std::string bus_id;
  int architecture = 0;  // 70 for a V100
  int64_t total_bytes = 0;
  bool drives_display = false;
};

struct CardSearch {
  std::vector<Card> cards;
  // Why there are none, as a sentence for the user.
  std::string problem;
  // The machine has an NVIDIA card that cannot be used, so falling back to the CPU must not be silent.
  bool unusable = false;
};

// Asks the driver, without making a context. It works in a build with no CUDA library too.
CardSearch find_cards();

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

}  // namespace turbo
