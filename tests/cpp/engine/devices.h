// Back ends for several ranks: a card each if there are enough, and otherwise the first for all.
#pragma once

#include <ostream>

#include "turbo/engine/run/pipeline.h"

namespace turbo::test {

struct Ranks {
  BackendKind kind;
  int count = 1;  // in each stage
  int stages = 1;

  // As a test's name, so that --gtest_filter='*Ranks*' selects those with several.
  friend void PrintTo(const Ranks& ranks, std::ostream* out) {
    if (ranks.stages > 1) *out << ranks.stages << "StagesOf";
    *out << (ranks.count * ranks.stages == 1 ? "Alone" : std::to_string(ranks.count) + "Ranks");
  }
};

// Why this machine cannot run them, for want of a card or of NCCL; empty if it can.
std::string why_unavailable(const Ranks& ranks);

// Those of one stage. Every stage gets the same cards.
Devices open_devices(const Ranks& ranks, Checks checks);
// With checks on, unless TURBO_CHECK asks for the sanitizer's kind.
Devices open_devices(const Ranks& ranks);
std::vector<Devices> open_stages(const Ranks& ranks);

}  // namespace turbo::test
