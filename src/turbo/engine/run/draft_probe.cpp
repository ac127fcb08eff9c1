#include "turbo/engine/run/draft_probe.h"

#include <numeric>

#include "turbo/core/error.h"
#include "turbo/core/transfer.h"
#include "turbo/engine/run/rank.h"

namespace turbo {

DraftProbe probe_drafts(Backend& backend, const ModelSpec& spec, const Plan& plan, WeightSource& source,
                        const std::vector<int32_t>& prompt) {
  require(plan.fits && plan.tp == 1 && plan.pp() == 1 && spec.mtp && !prompt.empty(),
          "the probe needs one rank, an MTP head and a prompt");
  backend.device().bind_thread();
  Rank rank(backend, nullptr, plan, spec.token_limit);
  rank.load(spec, source);
  DraftProbe probe{{}, std::vector<float>(int64_t{plan.drafts.most} * spec.vocabulary)};
  const auto run = [&](StepSequence sequence, int rounds) {
    sequence.state.resize(plan.state_blocks);
    sequence.pages.resize(ceil_div(plan.session_len, kPageTokens));
    std::iota(sequence.state.begin(), sequence.state.end(), 0);
    std::iota(sequence.pages.begin(), sequence.pages.end(), plan.state_blocks);
    Step step{{sequence}, {}};
    step.rounds = rounds;
    validate(step, plan, spec.token_limit);
    rank.launch(step);
    const SequenceResult result = rank.finish().front();
    for (const TokenLogprob& chosen : result.tokens) probe.tokens.push_back(chosen.token);
    probe.tokens.insert(probe.tokens.end(), result.drafts.begin(), result.drafts.end());
  };

  // Only the last round's logits stay in the workspace, so it all runs once for each.
  const int length = prompt.size();
  for (int rounds = 1; rounds <= plan.drafts.most; ++rounds) {
    probe.tokens.clear();
    StepSequence sequence;
    while (sequence.start < length) {
      const int end = std::min(sequence.start + plan.prefill_chunk, length);
      sequence.tokens.assign(prompt.begin() + sequence.start, prompt.begin() + end);
      if (end < length) sequence.next_token = prompt[end];
      if (end == length) sequence.sampling = std::make_shared<SamplingParams>();
      run(sequence, 0);
      sequence.start = end;
    }
    sequence.tokens.clear();
    sequence.drafting = true;
    sequence.masks = {TokenMask(mask_words(spec.token_limit), ~0u)};  // so that its drafts are reported
    run(sequence, rounds);
    const Tensor row = Tensor::host(&probe.logits[(rounds - 1) * spec.vocabulary], DType::f32, 1, spec.vocabulary);
    copy(backend.allocator(), row, rank.model().workspace().logits->first_rows(1), backend.stream());
  }
  return probe;
}

}  // namespace turbo
