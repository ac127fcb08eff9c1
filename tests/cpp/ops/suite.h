// One suite for every back end: --gtest_filter='cuda/*' selects one.
#pragma once

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "support/backends.h"
#include "turbo/check/rig.h"

namespace turbo::test {

using namespace check;

inline std::unique_ptr<Backend> open_prepared(BackendKind kind, OpLimits limits) {
  limits.threads = 2;
  std::unique_ptr<Backend> backend = open(kind, limits.threads);
  prepare_poisoned(*backend, limits);
  return backend;
}

template <class Case>
struct BackendCase {
  BackendKind kind;
  Case spec;

  friend void PrintTo(const BackendCase& param, std::ostream* out) { *out << name_of(param.spec); }
};

template <class Case>
std::vector<BackendCase<Case>> on_backend(BackendKind kind, const std::vector<Case>& cases) {
  std::vector<BackendCase<Case>> params;
  for (const Case& spec : cases) params.push_back({kind, spec});
  return params;
}

// Each case gets a back end of its own, prepared for no more than it needs, so that too small a scratch shows.
template <class Case, class Check>
class ComparisonTest : public testing::TestWithParam<BackendCase<Case>> {
 protected:
  void compare_with_reference() {
    const BackendCase<Case>& param = this->GetParam();
    if (const std::string why = why_unavailable(param.kind); !why.empty()) GTEST_SKIP() << why;
    const Check check(param.spec);
    const double share = check.run(*open_prepared(param.kind, check.limits()));
    this->RecordProperty("share_of_tolerance", std::to_string(share));
  }
};

// For tests whose answers are known beforehand, and which therefore pin the reference too.
class BackendTest : public testing::TestWithParam<BackendKind> {
 protected:
  void SetUp() override {
    if (const std::string why = why_unavailable(GetParam()); !why.empty()) GTEST_SKIP() << why;
  }
};

}  // namespace turbo::test

#define TURBO_COMPARE_WITH_REFERENCE(Suite, Check, cases)                                        \
  using Suite = ComparisonTest<decltype(cases)::value_type, Check>;                              \
  TEST_P(Suite, MatchesReference) { compare_with_reference(); }                                  \
  INSTANTIATE_TEST_SUITE_P(cpu, Suite, testing::ValuesIn(on_backend(BackendKind::cpu, cases)),   \
                           testing::PrintToStringParamName());                                   \
  INSTANTIATE_TEST_SUITE_P(cuda, Suite, testing::ValuesIn(on_backend(BackendKind::cuda, cases)), \
                           testing::PrintToStringParamName())

#define TURBO_ON_EVERY_BACKEND(Suite)                                                  \
  INSTANTIATE_TEST_SUITE_P(reference, Suite, testing::Values(BackendKind::reference)); \
  INSTANTIATE_TEST_SUITE_P(cpu, Suite, testing::Values(BackendKind::cpu));             \
  INSTANTIATE_TEST_SUITE_P(cuda, Suite, testing::Values(BackendKind::cuda))
