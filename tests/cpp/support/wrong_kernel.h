// A real device on which one kernel is wrong.
#pragma once

#include <set>
#include <string>

#include "turbo/check/cases.h"

namespace turbo::test {

struct WrongKernel {
  std::string op;         // by name_of; empty for none
  std::string variant{};  // empty for all
  bool faults = false;    // it throws a DeviceError, where otherwise one of its results is wrong
  std::set<std::string> ops_run{}, variants_run{};
};

// `wrong` must outlive it.
check::Subject subject_with(BackendKind kind, WrongKernel& wrong);

}  // namespace turbo::test
