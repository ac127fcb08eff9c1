#include "turbo/check/cases.h"

#include <algorithm>

#include "turbo/check/graph.h"
#include "turbo/core/error.h"

namespace turbo::check {
namespace {

template <class Check, class Spec>
Case make_case(const char* op, const Spec& spec, double (Check::*run)(Backend&) const = &Check::run) {
  return {op, name_of(spec), [spec, run] {
            const auto check = std::make_shared<const Check>(spec);
            return Comparison{check->limits(), [check, run](Backend& backend) { return (*check.*run)(backend); }};
          }};
}

OpLimits covering(const std::vector<Comparison>& comparisons) {
  OpLimits all;
  for (const auto field :
       {&OpLimits::tokens, &OpLimits::sequences, &OpLimits::context, &OpLimits::heads, &OpLimits::head_dim,
        &OpLimits::recurrent_heads, &OpLimits::vocabulary, &OpLimits::matrix_columns, &OpLimits::quantized_elements,
        &OpLimits::chosen_experts, &OpLimits::expert_inputs, &OpLimits::expert_width}) {
    for (const Comparison& comparison : comparisons) all.*field = std::max(all.*field, comparison.limits.*field);
  }
  return all;
}

std::unique_ptr<Backend> open_for(const Subject& subject, OpLimits limits) {
  std::unique_ptr<Backend> backend = subject.open();
  backend->device().bind_thread();
  limits.threads = subject.threads;
  prepare_poisoned(*backend, limits);
  return backend;
}

Verdict judge(const std::function<double()>& run) {
  try {
    return {run(), "", false};
  } catch (const OutOfMemoryError&) {
    throw;
  } catch (const DeviceError& error) {
    return {0, error.what(), true};
  } catch (const Error& error) {
    return {0, error.what(), false};
  }
}

}  // namespace

Case case_of(const StepCase& spec) { return make_case<StepCheck>("BeginStep", spec); }
Case case_of(const CopyCase& spec) { return make_case<CopyCheck>("CopyBlocks", spec); }
Case case_of(const MatrixCase& spec) { return make_case<EmbedCheck>("Embed", spec); }
Case case_of(const NormCase& spec) { return make_case<NormCheck>("RmsNorm", spec); }
Case case_of(const GatherCase& spec) { return make_case<GatherCheck>("GatherColumns", spec); }
Case case_of(const LinearCase& spec) { return make_case("Linear", spec, &LinearCheck::run_every_variant); }
Case case_of(const ExpertsCase& spec) { return make_case<ExpertsCheck>("MixExperts", spec); }
Case case_of(const ScaleCase& spec) { return make_case<ScaleCheck>("Scale", spec); }
Case case_of(const AttentionCase& spec) { return make_case<AttentionCheck>("RopeAndCache, Attention", spec); }
Case case_of(const DeltaNetCase& spec) { return make_case<DeltaNetCheck>("DeltaNet", spec); }
Case case_of(const AcceptCase& spec) { return make_case<AcceptCheck>("Accept", spec); }
Case case_of(const SampleCase& spec) { return make_case<SampleCheck>("Sample", spec); }
Case case_of(const PatchesCase& spec) { return make_case<PatchesCheck>("CutPatches", spec); }
Case case_of(const AddAndNormCase& spec) { return make_case<AddAndNormCheck>("AddAndNorm", spec); }
Case case_of(const PatchRopeCase& spec) { return make_case<PatchRopeCheck>("PatchRope", spec); }
Case case_of(const PatchAttentionCase& spec) { return make_case<PatchAttentionCheck>("PatchAttention", spec); }

std::vector<Case> all_cases(BackendKind kind) {
  std::vector<Case> cases;
  const auto add = [&cases](const auto& specs) {
    for (const auto& spec : specs) cases.push_back(case_of(spec));
  };
  add(step_cases());
  add(copy_cases());
  add(embed_cases());
  add(norm_cases());
  add(gather_cases());
  add(linear_cases());
  add(variant_cases());
  add(experts_cases());
  add(scale_cases());
  add(attention_cases());
  add(delta_net_cases());
  add(accept_cases());
  add(sample_cases());
  add(patches_cases());
  add(add_and_norm_cases());
  add(patch_rope_cases());
  add(patch_attention_cases());
  if (kind == BackendKind::cuda) {
    cases.push_back({"Graphs", "decode_steps", [] { return Comparison{replay_limits(), compare_replay}; }});
  }
  return cases;
}

Verdict try_case(const Subject& subject, const Case& tried) {
  const Comparison comparison = tried.build();
  return judge([&] { return comparison.run(*open_for(subject, comparison.limits)); });
}

void require_cases(const Subject& subject, const std::vector<Case>& cases) {
  std::vector<Comparison> comparisons;
  for (const Case& required : cases) comparisons.push_back(required.build());
  const std::unique_ptr<Backend> backend = open_for(subject, covering(comparisons));
  backend->allocator().reserve(8 * kMiB);  // which spares the driver a call for each buffer
  for (size_t index = 0; index < cases.size(); ++index) {
    const Verdict verdict = judge([&] { return comparisons[index].run(*backend); });
    require<DeviceError>(verdict.failure.empty(), cases[index].op, " failed its start-up check on ", subject.name,
                         ", with ", backend->name(), ", in case ", cases[index].name, ": ", verdict.failure,
                         "\nAnswers would be wrong, so the model was not loaded. Please run `turbo check`, and report "
                         "what it prints as a bug.");
  }
}

}  // namespace turbo::check
