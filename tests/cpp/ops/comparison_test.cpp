#include "ops/suite.h"
#include "support/ops/attention.h"
#include "support/ops/linear.h"
#include "support/ops/norm.h"
#include "support/ops/sample.h"
#include "support/ops/step.h"

namespace turbo::test {
namespace {

TURBO_COMPARE_WITH_REFERENCE(BeginStepOp, StepCheck, step_cases());
TURBO_COMPARE_WITH_REFERENCE(EmbedOp, EmbedCheck, embed_cases());
TURBO_COMPARE_WITH_REFERENCE(RmsNormOp, NormCheck, norm_cases());
TURBO_COMPARE_WITH_REFERENCE(GatherColumnsOp, GatherCheck, gather_cases());
TURBO_COMPARE_WITH_REFERENCE(LinearOp, LinearCheck, linear_cases());
TURBO_COMPARE_WITH_REFERENCE(ScaleOp, ScaleCheck, scale_cases());
TURBO_COMPARE_WITH_REFERENCE(AttentionOp, AttentionCheck, attention_cases());
TURBO_COMPARE_WITH_REFERENCE(SampleOp, SampleCheck, sample_cases());

}  // namespace
}  // namespace turbo::test
