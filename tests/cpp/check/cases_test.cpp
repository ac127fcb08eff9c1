#include "turbo/check/cases.h"

#include <gtest/gtest.h>

#include "support/wrong_kernel.h"

namespace turbo::test {
namespace {

check::Verdict verdict_with(WrongKernel wrong) {
  return check::try_case(subject_with(BackendKind::cpu, wrong), check::case_of(check::NormCase{3, 72}));
}

TEST(Verdicts, ARightKernelUsesSomeOfItsTolerance) {
  const check::Verdict verdict = verdict_with({""});
  EXPECT_EQ(verdict.failure, "");
  EXPECT_GT(verdict.share, 0);
  EXPECT_LE(verdict.share, 1);
}

TEST(Verdicts, AMismatchSaysWhereAndLetsTheSuiteGoOn) {
  const check::Verdict verdict = verdict_with({"RmsNorm"});
  EXPECT_EQ(verdict.failure.rfind("out: 1 of 216 values are wrong, in rows 0 to 0", 0), 0u) << verdict.failure;
  EXPECT_FALSE(verdict.fatal);
}

TEST(Verdicts, ADeviceFaultIsFatal) {
  const check::Verdict verdict = verdict_with({"RmsNorm", "", true});
  EXPECT_EQ(verdict.failure, "a planted fault");
  EXPECT_TRUE(verdict.fatal);
}

}  // namespace
}  // namespace turbo::test
