#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string>

#include "turbo/core/error.h"

namespace turbo::test {

// For EXPECT_TRUE: `action` throws a `Kind` whose message holds `text`.
template <class Kind = Error>
testing::AssertionResult throws(const std::function<void()>& action, const std::string& text) {
  try {
    action();
  } catch (const Kind& error) {
    if (std::string(error.what()).find(text) != std::string::npos) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "it threw \"" << error.what() << "\"";
  }
  return testing::AssertionFailure() << "it did not throw";
}

}  // namespace turbo::test
