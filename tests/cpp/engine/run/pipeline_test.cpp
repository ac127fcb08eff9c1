// Real stages of a tiny model: that they work at once, take what the plan says, and fail together.
#include <gtest/gtest.h>

#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <set>

#include "engine/client.h"
#include "engine/faults.h"
#include "support/throws.h"
#include "support/tiny_model.h"

namespace turbo::test {
namespace {

using Hook = std::function<void(int stage, const Step&)>;

// Calls a hook before each of a stage's steps.
class HookedStage : public Stage {
 public:
  HookedStage(std::unique_ptr<Stage> inner, int index, Hook hook)
      : hook_(std::move(hook)), inner_(std::move(inner)), index_(index) {}

  void launch(const Step& step) override { inner_->launch(step); }
  StepResult finish() override { return inner_->finish(); }
  StepResult run(const Step& step, Relay& relay) override {
    hook_(index_, step);
    return inner_->run(step, relay);
  }

 private:
  Hook hook_;  // first, so that it outlives the stage
  std::unique_ptr<Stage> inner_;
  int index_;
};

// Nobody leaves until all have come. Only a test that fails sees the deadline.
class Meeting {
 public:
  explicit Meeting(int size) : absent_(size) {}

  void attend() {
    std::unique_lock lock(mutex_);
    --absent_;
    changed_.notify_all();
    require(changed_.wait_for(lock, std::chrono::minutes(2), [this] { return absent_ == 0; }), "a stage never came");
  }
  bool held() {
    const std::lock_guard lock(mutex_);
    return absent_ == 0;
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  int absent_;
};

class PipelineTest : public testing::TestWithParam<Ranks> {
 protected:
  // A hybrid, so some stages have no attention and others no state.
  static ModelSpec spec_of(int layers) {
    TinyOptions options;
    options.layers = layers;
    options.tied = true;
    options.delta_net = {2, 4, 32, 32};
    return tiny_spec(options);
  }

  void SetUp() override {
    if (const std::string why = why_unavailable(ranks); !why.empty()) GTEST_SKIP() << why;
    Settings settings;
    settings.session_len = kPageTokens;
    settings.cache_tokens = 200 * kPageTokens;
    settings.max_batch_size = ranks.stages;
    settings.max_prefill_token_num = 8;
    settings.tp = ranks.count;
    settings.pp = ranks.stages;
    settings.threads = 2;
    plan = make_plan(model.spec(), settings, {ranks.kind, "", kGiB});
  }

  Engine start(std::unique_ptr<Executor> executor) {
    return {std::move(executor), plan, {model.spec().vocabulary, model.spec().token_limit}, Checks::on};
  }

  std::unique_ptr<Executor> hooked(const Hook& hook) {
    std::vector<std::unique_ptr<Stage>> stages;
    for (int stage = 0; stage < ranks.stages; ++stage) {
      stages.push_back(
          std::make_unique<HookedStage>(load_team(open_devices(ranks), model.spec(), plan, model, stage), stage, hook));
    }
    return make_pipeline(std::move(stages), plan, false);
  }

  std::unique_ptr<Executor> faulty() {
    std::vector<Devices> stages;
    for (Faults& own : faults) stages.push_back(open_faulty_devices(ranks, Checks::on, own));
    return load_pipeline(std::move(stages), model.spec(), plan, model);
  }

  void expect_nothing_held() {
    for (const Faults& own : faults) EXPECT_EQ(own.held, 0);
  }

  const Ranks ranks = GetParam();
  TinyModel model{spec_of(ranks.stages)};
  Plan plan;
  std::deque<Faults> faults = std::deque<Faults>(ranks.stages);
  Client client;
};

using StagesOnTheirOwn = PipelineTest;  // which do not take turns

TEST_P(StagesOnTheirOwn, AllWorkAtOnceOnTheChunksOfOnePrompt) {
  Meeting meeting(ranks.stages);
  Engine engine = start(hooked([&](int stage, const Step& step) {
    if (step.sequences.front().start == 8 * (ranks.stages - 1 - stage)) meeting.attend();
  }));
  const Answer& answer = client.await(engine.submit(plain_request(40, 2), client.outbox));
  EXPECT_EQ(answer.tokens.size(), 2u) << answer.error;
  EXPECT_TRUE(meeting.held());
}

TEST_P(StagesOnTheirOwn, AllWorkAtOnceOnDifferentStreams) {
  constexpr int kSettled = 20;  // by this step, every stream decodes
  Meeting meeting(ranks.stages);
  std::promise<void> submitted;
  const std::shared_future<void> gate = submitted.get_future();
  std::vector<int> steps(ranks.stages), slots(ranks.stages);
  Engine engine = start(hooked([&](int stage, const Step& step) {
    gate.wait();
    if (steps[stage]++ != kSettled - stage) return;
    EXPECT_EQ(step.sequences.size(), 1u);
    EXPECT_TRUE(step.sequences.front().tokens.empty());
    slots[stage] = step.sequences.front().slot;
    meeting.attend();
  }));
  for (int i = 0; i < ranks.stages; ++i) engine.submit(plain_request(2, kSettled, i), client.outbox);
  submitted.set_value();
  for (RequestId id = 0; id < ranks.stages; ++id) EXPECT_EQ(client.await(id).error, "");
  EXPECT_TRUE(meeting.held());
  EXPECT_EQ(std::set(slots.begin(), slots.end()).size(), slots.size());
}

TEST_P(StagesOnTheirOwn, OneThatHangsIsNamedAtTheDeadline) {
  plan.step_timeout = ranks.kind == BackendKind::cuda ? 5 : 2;
  const int hung = ranks.stages - 1;
  std::promise<void> release;
  // The engine leaves its loop behind, which frees the stages, and so this hook, once the step has come back.
  std::promise<void> freed;
  const std::future<void> all_freed = freed.get_future();
  std::shared_ptr<void> witness(nullptr, [&freed](void*) { std::promise(std::move(freed)).set_value(); });
  auto executor = hooked([hung, witness = std::move(witness), gate = release.get_future().share()](int stage, auto&) {
    if (stage == hung) gate.wait();
  });
  Engine engine = start(std::move(executor));
  EXPECT_EQ(client.await(engine.submit(plain_request(2, 2), client.outbox)).error,
            concat("a step did not finish within step_timeout (", plan.step_timeout, " s) in stage ", hung));
  engine.close();
  release.set_value();
  all_freed.wait();
}

TEST_P(PipelineTest, AFailureInAnyStageEndsTheRequestsWithItsCauseAndNoWrongToken) {
  const auto answer_with = [&](int stage, Site site, int passes) {
    Engine engine = start(faulty());
    faults[stage].plant(site, ranks.count - 1, passes);
    Client own;
    return own.await(engine.submit(plain_request(20, 4), own.outbox));
  };
  const Answer whole = answer_with(0, Site::allocation, 0);  // of which there is none after the start
  ASSERT_EQ(whole.tokens.size(), 4u) << whole.error;
  faults[0].plant(Site::op, -1, 0);
  for (int stage = 0; stage < ranks.stages; ++stage) {
    for (const auto& [site, passes] : {std::pair{Site::op, 3}, {Site::wait, 1}, {Site::wait, 4}}) {
      SCOPED_TRACE(concat("pass ", passes, " of site ", static_cast<int>(site), " in stage ", stage));
      const Answer answer = answer_with(stage, site, passes);
      const std::string rank = ranks.count > 1 ? concat("rank ", ranks.count - 1, ": ") : "";
      EXPECT_EQ(answer.error, concat("stage ", stage, ": ", rank, Faults::kMessage));
      EXPECT_TRUE(std::equal(answer.tokens.begin(), answer.tokens.end(), whole.tokens.begin()));
      expect_nothing_held();
    }
  }
}

TEST_P(PipelineTest, AFailureToLoadTheLastStageFreesTheOthers) {
  faults.back().plant(Site::allocation, 0, 3);
  EXPECT_TRUE(throws<OutOfMemoryError>([&] { faulty(); }, Faults::kMessage));
  expect_nothing_held();
}

TEST_P(PipelineTest, EachStageTakesExactlyWhatThePlanSays) {
  std::vector<Devices> stages;
  std::vector<std::pair<const Allocator*, int64_t>> openings;
  for (int stage = 0; stage < ranks.stages; ++stage) {
    // Guard bytes are not planned.
    const Allocator& allocator = stages.emplace_back(open_devices(ranks, Checks::off)).backends.front()->allocator();
    openings.emplace_back(&allocator, allocator.bytes_held());
  }
  Engine engine = start(load_pipeline(std::move(stages), model.spec(), plan, model));
  EXPECT_EQ(client.await(engine.submit(plain_request(20, 3), client.outbox)).tokens.size(), 3u);
  for (int index = 0; index < ranks.stages; ++index) {
    const auto [allocator, opening] = openings[index];
    const StagePlan& stage = plan.stages[index];
    EXPECT_EQ(allocator->bytes_held() - opening, stage.weights_bytes + stage.workspace_bytes + stage.cache_bytes);
    EXPECT_EQ(allocator->bytes_held(Memory::pinned), stage.staging_bytes);
  }
}

TEST_P(PipelineTest, AStepThatNeedsATokenStillInFlightIsRefused) {
  const auto pipeline = load_pipeline(open_stages(ranks), model.spec(), plan, model);
  StepSequence sequence;
  sequence.tokens = {1, 2};
  sequence.pages = {0};
  for (int block = 1; block <= plan.state_blocks; ++block) sequence.state.push_back(block);
  sequence.sampling = std::make_shared<SamplingParams>();
  pipeline->launch({{sequence}, {}});
  sequence.tokens.clear();
  sequence.start = 2;
  EXPECT_TRUE(throws<Error>([&] { pipeline->launch({{sequence}, {}}); }, "has not left the last stage"));
}

const auto kName = testing::PrintToStringParamName();
INSTANTIATE_TEST_SUITE_P(cpu, PipelineTest,
                         testing::Values(Ranks{BackendKind::cpu, 1, 3}, Ranks{BackendKind::cpu, 2, 2}), kName);
INSTANTIATE_TEST_SUITE_P(cuda, PipelineTest,
                         testing::Values(Ranks{BackendKind::cuda, 1, 3}, Ranks{BackendKind::cuda, 2, 2}), kName);
INSTANTIATE_TEST_SUITE_P(cpu, StagesOnTheirOwn,
                         testing::Values(Ranks{BackendKind::cpu, 1, 3}, Ranks{BackendKind::cpu, 2, 2}), kName);
INSTANTIATE_TEST_SUITE_P(cuda, StagesOnTheirOwn, testing::Values(Ranks{BackendKind::cuda, 1, 3}), kName);

}  // namespace
}  // namespace turbo::test
