#pragma once

#include <memory>
#include <optional>
#include <string>

#include "turbo/backends/factory.h"

namespace turbo::test {

// Why this machine or build cannot run that kind of back end; empty if it can.
std::string why_unavailable(BackendKind kind);

// By default with checks on, unless TURBO_CHECK asks for the sanitizer's kind.
std::unique_ptr<Backend> open(BackendKind kind, int threads = 2, const std::string& tuning_folder = "",
                              std::optional<Checks> checks = {});

}  // namespace turbo::test
