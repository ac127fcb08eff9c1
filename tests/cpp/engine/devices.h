// Back ends for several ranks: a card each if there are enough, and otherwise the first for all.
#pragma once

#include <ostream>

#include "turbo/engine/team.h"

namespace turbo::test {

struct Ranks {
  BackendKind kind;
  int count = 1;

  // As a test's name, so that --gtest_filter='*Ranks*' selects those with several.
  friend void PrintTo(const Ranks& ranks, std::ostream* out) {
    *out << (ranks.count == 1 ? "Alone" : std::to_string(ranks.count) + "Ranks");
  }
};

// Why this machine cannot run them, for want of a card or of NCCL; empty if it can.
std::string why_unavailable(const Ranks& ranks);

Devices open_devices(const Ranks& ranks, Checks checks);
// With checks on, unless TURBO_CHECK asks for the sanitizer's kind.
Devices open_devices(const Ranks& ranks);

}  // namespace turbo::test
