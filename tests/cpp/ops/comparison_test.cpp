#include "ops/suite.h"
#include "turbo/check/accept.h"
#include "turbo/check/attention.h"
#include "turbo/check/copy.h"
#include "turbo/check/delta_net.h"
#include "turbo/check/experts.h"
#include "turbo/check/linear.h"
#include "turbo/check/norm.h"
#include "turbo/check/patch_attention.h"
#include "turbo/check/sample.h"
#include "turbo/check/step.h"
#include "turbo/check/vision.h"

namespace turbo::test {
namespace {

TURBO_COMPARE_WITH_REFERENCE(BeginStepOp, StepCheck, step_cases());
TURBO_COMPARE_WITH_REFERENCE(CopyBlocksOp, CopyCheck, copy_cases());
TURBO_COMPARE_WITH_REFERENCE(EmbedOp, EmbedCheck, embed_cases());
TURBO_COMPARE_WITH_REFERENCE(RmsNormOp, NormCheck, norm_cases());
TURBO_COMPARE_WITH_REFERENCE(GatherColumnsOp, GatherCheck, gather_cases());
TURBO_COMPARE_WITH_REFERENCE(LinearOp, LinearCheck, linear_cases());
TURBO_COMPARE_WITH_REFERENCE(MixExpertsOp, ExpertsCheck, experts_cases());
TURBO_COMPARE_WITH_REFERENCE(ScaleOp, ScaleCheck, scale_cases());
TURBO_COMPARE_WITH_REFERENCE(AttentionOp, AttentionCheck, attention_cases());
TURBO_COMPARE_WITH_REFERENCE(DeltaNetOp, DeltaNetCheck, delta_net_cases());
TURBO_COMPARE_WITH_REFERENCE(AcceptOp, AcceptCheck, accept_cases());
TURBO_COMPARE_WITH_REFERENCE(SampleOp, SampleCheck, sample_cases());
TURBO_COMPARE_WITH_REFERENCE(CutPatchesOp, PatchesCheck, patches_cases());
TURBO_COMPARE_WITH_REFERENCE(AddAndNormOp, AddAndNormCheck, add_and_norm_cases());
TURBO_COMPARE_WITH_REFERENCE(PatchRopeOp, PatchRopeCheck, patch_rope_cases());
TURBO_COMPARE_WITH_REFERENCE(PatchAttentionOp, PatchAttentionCheck, patch_attention_cases());

}  // namespace
}  // namespace turbo::test
