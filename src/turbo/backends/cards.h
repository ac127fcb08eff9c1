// Finds NVIDIA cards and the library that suits each, with nothing but the driver.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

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

// Makes no context, and works in a build with no CUDA library too.
CardSearch find_cards();

// The path of the newest library in `folder` that the card can run, up to `cap` (TURBO_ARCH's value, or empty).
// Throws DeviceError with the remedy.
std::string choose_cuda_library(const Card& card, const std::string& folder, const std::string& cap);

}  // namespace turbo
