// Drafts whose hits the test controls, on real ranks. Masks force the answer, so that rounding cannot change which
// drafts are right, and the logprobs show whether a wrong one has left a trace.
#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "engine/devices.h"
#include "support/tiny_model.h"
#include "turbo/core/error.h"

namespace turbo::test {
namespace {

constexpr int kSequences = 3, kPrompt = 50, kAnswer = 26, kTokenLimit = TinyOptions{}.token_limit;

int32_t token_at(int sequence, int position) { return mix_bits(1000 * sequence + position) % kTokenLimit; }

class Verification : public testing::TestWithParam<Ranks> {
 protected:
  void SetUp() override {
    if (const std::string why = why_unavailable(GetParam()); !why.empty()) GTEST_SKIP() << why;
  }

  void load(const TinyOptions& options, int kv_bits) {
    TinyModel model(tiny_spec(options));
    Settings settings;
    settings.session_len = 2 * kPageTokens;
    settings.max_batch_size = kSequences + 1;
    settings.cache_tokens = 200 * kPageTokens;
    settings.speculative = DraftSource::ngram;
    settings.kv_bits = kv_bits;
    settings.tp = GetParam().count;
    plan_ = make_plan(model.spec(), settings, {GetParam().kind, "", kGiB});
    team_ = load_team(open_devices(GetParam()), model.spec(), plan_, model);
  }

  // Its first `drafts` drafts are right, but for the one at `wrong`.
  StepSequence entry(int index, int start, int drafts, int wrong) const {
    StepSequence sequence;
    sequence.slot = index;
    sequence.start = start;
    sequence.pages = {2 * index + 1, 2 * index};
    sequence.state.resize(plan_.state_blocks);
    std::iota(sequence.state.begin(), sequence.state.end(), 2 * kSequences + index * plan_.state_blocks);
    sequence.sampling = std::make_shared<SamplingParams>();
    for (int position = 0; start == 0 && position < kPrompt; ++position) {
      sequence.tokens.push_back(token_at(index, position));
    }
    for (int draft = 0; draft <= drafts; ++draft) {
      const int32_t token = token_at(index, std::max(start + 1, kPrompt) + draft);
      sequence.masks.emplace_back(mask_words(kTokenLimit))[token / kMaskWordBits] = 1u << token % kMaskWordBits;
      if (draft < drafts) sequence.drafts.push_back((token + (draft == wrong)) % kTokenLimit);
    }
    return sequence;
  }

  // The logprobs of each sequence's answer, with up to `most` drafts a step.
  std::vector<std::vector<float>> decode(int most) {
    std::mt19937 random(most);
    std::vector<std::vector<float>> answers(kSequences);
    for (;;) {
      Step step;
      std::vector<size_t> yields;
      for (int index = 0; index < kSequences; ++index) {
        const int done = answers[index].size();
        if (done == kAnswer) continue;
        const int drafts = done == 0 ? 0 : std::min<int>(random() % (most + 1), kAnswer - done - 1);
        const int wrong = random() % (drafts + 1);
        step.sequences.push_back(entry(index, done == 0 ? 0 : kPrompt + done - 1, drafts, wrong));
        yields.push_back(wrong + 1);
      }
      if (step.sequences.empty()) return answers;
      team_->launch(step);
      const StepResult result = team_->finish();
      for (size_t i = 0; i < result.size(); ++i) {
        require(result[i].tokens.size() == yields[i], "expected ", yields[i], " tokens, found ",
                result[i].tokens.size());
        std::vector<float>& answer = answers[step.sequences[i].slot];
        for (const TokenLogprob& chosen : result[i].tokens) {
          EXPECT_EQ(chosen.token, token_at(step.sequences[i].slot, kPrompt + answer.size()));
          answer.push_back(chosen.logprob);
        }
      }
    }
  }

  // On a card, the promise for any change of batch. The reference works in doubles, and saves a draft's in floats.
  void expect_plain_answers() {
    const BackendKind kind = GetParam().kind;
    const double allowed = kind == BackendKind::cuda ? 0.05 : kind == BackendKind::cpu ? 0 : 0.005;
    const auto plain = decode(0);
    for (const int most : {2, kMaxDrafts}) {
      const auto found = decode(most);
      for (int i = 0; i < kSequences * kAnswer; ++i) {
        ASSERT_NEAR(found[i / kAnswer][i % kAnswer], plain[i / kAnswer][i % kAnswer], allowed) << i << " of " << most;
      }
    }
  }

  Plan plan_;
  std::unique_ptr<Executor> team_;
};

TEST_P(Verification, WrongDraftsLeaveNoTraceInPagesOrStates) {
  TinyOptions options;
  options.delta_net = {2, 4, 16, 16};
  load(options, 16);
  expect_plain_answers();
}

TEST_P(Verification, NorInAQuantisedCacheUnderAWindow) {
  TinyOptions options;
  options.window = 20;
  load(options, 8);
  expect_plain_answers();
}

INSTANTIATE_TEST_SUITE_P(reference, Verification, testing::Values(Ranks{BackendKind::reference}),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(cpu, Verification, testing::Values(Ranks{BackendKind::cpu}, Ranks{BackendKind::cpu, 2}),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(cuda, Verification, testing::Values(Ranks{BackendKind::cuda}, Ranks{BackendKind::cuda, 2}),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace turbo::test
