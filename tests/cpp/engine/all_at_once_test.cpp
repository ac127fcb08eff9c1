// Drafts, pictures, snapshots, preemption and cancellation together, on the CPU's kernels with steps overlapped as they
// are on a card. The test is the forward loop, so a seed decides every step.
#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "engine/devices.h"
#include "engine/fake_device.h"
#include "support/tiny_model.h"
#include "support/tiny_vision.h"
#include "turbo/core/error.h"
#include "turbo/engine/schedule/scheduler.h"

namespace turbo::test {
namespace {

constexpr int kSession = 4 * kPageTokens, kRequests = 10, kTokenLimit = TinyOptions{}.token_limit;

ModelSpec spec_with(bool hybrid, DraftSource source) {
  TinyOptions options;
  if (hybrid) options.delta_net = {2, 4, 16, 16};
  ModelSpec spec = tiny_spec(options);
  spec.vision = tiny_vision_spec(Tower::qwen);
  spec.rope.sections = {2, 2};
  if (source == DraftSource::mtp) spec.mtp = MtpSpec{{}, spec.layers.back(), std::nullopt};
  return spec;
}

// Answers are made of two tokens, so that any draft is right about half of the time.
Request random_request(std::mt19937& random) {
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  Request request = plain_request(kPageTokens - 4 + below(kPageTokens / 2), below(3) ? kSession : 50, below(2));
  if (const auto picture = static_cast<uint8_t>(below(3))) {
    const int height = 6 * (1 + picture), width = 18;  // its tokens lie across the end of the first page, or before it
    const Pixels pixels{{{picture}, height, width}, random_pixels({1, height, width}, picture)};
    request.prompt.resize(std::max<size_t>(request.prompt.size(), kPageTokens + 5));
    request.tiles = {{std::make_shared<Pixels>(pixels), picture == 1 ? 9 : kPageTokens - 4}};
  }
  for (int token = 2; token < kTokenLimit; ++token) request.logit_bias[token] = -INFINITY;
  request.logprobs = below(3);
  request.seed = random();
  request.temperature = below(2) * 3;
  request.frequency_penalty = below(2) * 0.2;
  if (below(4) == 0) request.stop_ids = {1}, request.min_new_tokens = below(40);
  return request;
}

struct Outcome {
  std::vector<Answer> answers;
  Stats stats;
};

// With `disorder`, requests come at random times, and every fifth is cancelled part of the way.
Outcome serve(const Ranks& ranks, const ModelSpec& spec, const Plan& plan, const std::vector<Request>& requests,
              std::mt19937* disorder) {
  TinyModel model(spec);
  const Vocabulary vocabulary{spec.vocabulary, spec.token_limit};
  const std::unique_ptr<Executor> executor = load_team(open_devices(ranks), spec, plan, model);
  Scheduler scheduler(plan, vocabulary);
  std::vector<Answer> answers;
  while (answers.size() < requests.size() || !scheduler.idle()) {
    if (const size_t id = answers.size();
        id < requests.size() && (disorder ? (*disorder)() % 3 == 0 : scheduler.idle())) {
      scheduler.add(id, make_job(requests[id], vocabulary, plan.session_len, plan.images));
      answers.emplace_back();
    }
    if (const std::optional<Step> step = scheduler.schedule()) {
      executor->launch(*step);
    } else if (scheduler.steps_in_flight() > 0) {
      scheduler.commit(executor->finish());
    }
    for (size_t id = 4; disorder && id < answers.size(); id += 5) {
      if (answers[id].tokens.size() > 2 * id) scheduler.cancel(id);
    }
    for (const Update& update : scheduler.take_updates()) answers[update.request].add(update);
    scheduler.audit();
  }
  return {answers, scheduler.stats()};
}

Plan plan_for(const Ranks& ranks, const ModelSpec& spec, Settings settings) {
  settings.session_len = kSession;
  settings.max_batch_size = 3;
  settings.tp = ranks.count;
  const DeviceDescription device{ranks.kind, "", kGiB};
  // Three can start, but not all can end. The plan adds one state to this.
  settings.cache_tokens = (2 * make_plan(spec, settings, device).state_blocks + 9) * kPageTokens;
  return make_plan(spec, settings, device);
}

// How often the runs met each case, to show that they test it.
struct Coverage {
  int64_t preemptions = 0, cache_hits = 0;
};

void expect_solo_answers(const Ranks& ranks, bool hybrid, DraftSource source, uint32_t seed, Coverage& coverage) {
  std::mt19937 random(seed);
  std::vector<Request> requests;
  while (requests.size() < kRequests) requests.push_back(random_request(random));

  Settings settings;
  settings.prefix_caching = false;
  const ModelSpec plain = spec_with(hybrid, DraftSource::none), spec = spec_with(hybrid, source);
  const Outcome alone = serve(ranks, plain, plan_for(ranks, plain, settings), requests, nullptr);

  settings.prefix_caching = true;
  settings.speculative = source;
  settings.speculative_num_draft_tokens = 2 + seed % 6;
  settings.max_prefill_token_num = 5 + random() % 60;
  Plan plan = plan_for(ranks, spec, settings);
  plan.steps_in_flight = 2;
  plan.snapshot_interval = kPageTokens;
  const auto [answers, stats] = serve(ranks, spec, plan, requests, &random);

  for (int id = 0; id < kRequests; ++id) {
    Answer expected = alone.answers[id];
    if (answers[id].finish_reason == FinishReason::abort) {
      expected.tokens.resize(answers[id].tokens.size());
      expected.logprobs.resize(answers[id].logprobs.size());
    }
    EXPECT_EQ(answers[id].error, "") << id;
    EXPECT_EQ(answers[id].tokens, expected.tokens) << id;
    EXPECT_EQ(answers[id].logprobs, expected.logprobs) << id;
    coverage.cache_hits += answers[id].cached_tokens > 0;
  }
  coverage.preemptions += stats.preemptions;
  EXPECT_GT(stats.accepted_tokens, 0);
  EXPECT_LT(stats.accepted_tokens, stats.drafted_tokens);
  EXPECT_EQ(stats.pages_in_use, 0);
}

using AllAtOnce = testing::TestWithParam<Ranks>;

TEST_P(AllAtOnce, AnswersAreBitIdenticalToPlainSoloAnswers) {
  uint32_t seed = 0;
  for (const bool hybrid : {false, true}) {
    Coverage coverage;
    for (const DraftSource source : {DraftSource::ngram, DraftSource::mtp}) {
      SCOPED_TRACE(concat("seed ", ++seed));
      expect_solo_answers(GetParam(), hybrid, source, seed, coverage);
    }
    EXPECT_GT(coverage.preemptions, 0);
    EXPECT_GT(coverage.cache_hits, 0);
  }
}

INSTANTIATE_TEST_SUITE_P(cpu, AllAtOnce, testing::Values(Ranks{BackendKind::cpu}, Ranks{BackendKind::cpu, 2}),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace turbo::test
