// Hybrid models: recurrent states in the pool, and prefix caching through their snapshots.
#include <gtest/gtest.h>

#include "engine/rig.h"
#include "support/throws.h"

namespace turbo::test {
namespace {

using Counts = std::vector<int>;

constexpr int kPage = 4;   // tokens
constexpr int kState = 5;  // blocks

// A pool of this many pages and states, of which a session may have all the pages.
Plan hybrid_plan(int pages, int states, int steps_in_flight = 2) {
  Plan plan = plain_plan(pages, kPage, steps_in_flight);
  plan.state_blocks = kState;
  plan.pages += states * kState;
  return plan;
}

// It starts with `shared` tokens that all have, and goes on with its flavour's.
Request prompt_of(int shared, int length, int flavour, std::vector<int64_t> points = {}, int new_tokens = 3) {
  Request request = plain_request(length, new_tokens, flavour);
  const Request start = plain_request(shared, 0, 999);
  std::copy(start.prompt.begin(), start.prompt.end(), request.prompt.begin());
  request.snapshot_points = std::move(points);
  return request;
}

// Runs a request to its end, checks its answer, and returns how much of its prompt was cached.
int cached_tokens(Rig& rig, const Request& request) {
  const RequestId id = rig.add(request);
  rig.run();
  EXPECT_EQ(rig.answers[id].tokens, rig.solo(id).tokens);
  EXPECT_EQ(rig.scheduler.stats().pages_in_use, 0);
  return rig.answers[id].cached_tokens;
}

// Of a lone request: its position after each step that saves its state.
Counts saved_positions(const std::vector<Step>& steps) {
  Counts positions;
  for (const Step& step : steps) {
    if (!step.saves.empty()) positions.push_back(step.sequences[0].start + step.sequences[0].token_count());
  }
  return positions;
}

TEST(States, APoolOfOneStateAndItsPagesServesEveryRequestInTurn) {
  Rig rig(hybrid_plan(8, 1), kPage);
  for (int i = 0; i < 5; ++i) rig.add(plain_request(9 + i, 40, i % 2));
  rig.run();
  for (RequestId id = 0; id < 5; ++id) EXPECT_EQ(rig.answers[id].tokens, rig.solo(id).tokens);
  EXPECT_EQ(rig.scheduler.stats().pages_in_use, 0);
}

TEST(States, APoolWithNoRoomForAStateIsRefused) {
  Plan plan = hybrid_plan(8, 1);
  --plan.pages;
  EXPECT_TRUE(throws<Error>([&] { Rig rig(plan, kPage); }, "with its recurrent state, does not fit in 12 pages"));
}

TEST(States, OnlyRunningRequestsHoldOne) {
  Plan plan = hybrid_plan(6, 2, 1);
  plan.prefix_caching = false;
  Rig rig(plan, kPage);
  for (int i = 0; i < 3; ++i) rig.add(plain_request(7, 2, i));
  EXPECT_TRUE(rig.step().saves.empty());
  const Stats stats = rig.scheduler.stats();
  EXPECT_EQ(stats.running, 2);
  EXPECT_EQ(stats.pages_in_use, 2 * (kState + 2));
  rig.run();
  EXPECT_EQ(rig.scheduler.stats().pages_cached, 0);
}

TEST(Snapshots, AreTakenAtWholePagesBeforeTheGivenPointsAndAtIntervals) {
  Plan plan = hybrid_plan(32, 9);
  plan.snapshot_interval = 24;
  Rig rig(plan, kPage);
  rig.add(prompt_of(0, 60, 0, {57, 3, 10, 9}, 20));
  EXPECT_EQ(saved_positions(rig.run()), (Counts{8, 24, 48, 56, 72}));
  EXPECT_EQ(rig.scheduler.stats().pages_cached, 72 / kPage + 5 * kState);
}

TEST(Snapshots, APromptWithNoPointsGetsOneBeforeItsLastToken) {
  for (const auto& [length, cached] : {std::pair{12, 8}, {13, 12}, {4, 0}}) {
    Rig rig(hybrid_plan(16, 3), kPage);
    EXPECT_EQ(cached_tokens(rig, plain_request(length, 9)), 0);
    EXPECT_EQ(cached_tokens(rig, plain_request(length, 9)), cached);
    EXPECT_EQ(rig.scheduler.stats().pages_cached, cached > 0 ? cached / kPage + kState : 0);
  }
}

TEST(Snapshots, AHitEndsAtTheLastOneAndAForkGetsItsOwn) {
  Rig rig(hybrid_plan(64, 9), kPage);
  EXPECT_EQ(cached_tokens(rig, prompt_of(22, 40, 1, {8, 40})), 0);
  EXPECT_EQ(cached_tokens(rig, prompt_of(22, 40, 2)), 8);
  EXPECT_EQ(cached_tokens(rig, prompt_of(22, 40, 3)), 20);
}

TEST(Snapshots, PromptsThatArriveTogetherSaveTheirSharedStartOnce) {
  Rig rig(hybrid_plan(64, 20), kPage);
  for (int i = 0; i < 6; ++i) rig.add(prompt_of(16, 19, i, {16}));
  size_t saved = 0;
  for (const Step& step : rig.run()) saved += step.saves.size();
  EXPECT_EQ(saved, size_t{kState});
  EXPECT_EQ(cached_tokens(rig, prompt_of(16, 19, 6, {16})), 16);
}

TEST(Snapshots, AnAdmittedRequestThatHasNotStartedGainsFromALaterOne) {
  Plan plan = hybrid_plan(64, 9, 1);
  plan.prefill_chunk = plan.busy_prefill_chunk = 4;
  Rig rig(plan, kPage);
  for (int i = 0; i < 2; ++i) rig.add(prompt_of(16, 20, i, {16}));
  rig.run();
  EXPECT_EQ(rig.answers[1].cached_tokens, 16);
  EXPECT_EQ(rig.answers[1].tokens, rig.solo(1).tokens);
}

TEST(Snapshots, OneThatNoSampleHasProvedFiniteIsNeverCached) {
  Rig rig(hybrid_plan(16, 3), kPage);
  Request request = plain_request(13, 3);
  request.prompt[2] = kNanToken;
  rig.add(request);
  EXPECT_EQ(saved_positions(rig.run()), Counts{12});
  EXPECT_EQ(rig.scheduler.stats().pages_cached, 0);

  const RequestId cancelled = rig.add(plain_request(13, 3));
  ASSERT_FALSE(rig.launch()->saves.empty());
  rig.cancel(cancelled);
  rig.run();
  EXPECT_EQ(rig.scheduler.stats().pages_cached + rig.scheduler.stats().pages_in_use, 0);
}

TEST(Snapshots, OneFromTheStepPastAStopTokenIsDropped) {
  Plan plan = hybrid_plan(16, 3);
  plan.snapshot_interval = kPage;
  Rig rig(plan, kPage);
  Request request = plain_request(3, 10);
  request.stop_ids = {solo_answer(request, 64).tokens[0]};
  rig.add(request);
  EXPECT_EQ(saved_positions(rig.run()), Counts{4});
  EXPECT_EQ(rig.scheduler.stats().pages_cached, 0);
}

TEST(Snapshots, ARequestForLogitsNeitherTakesNorLeavesOne) {
  Rig rig(hybrid_plan(16, 3), kPage);
  Request request = plain_request(13, 2);
  cached_tokens(rig, request);
  request = plain_request(22, 2);
  request.logits = true;
  rig.add(request);
  const std::vector<Step> steps = rig.run();
  ASSERT_EQ(steps.size(), 1u);
  EXPECT_TRUE(steps[0].restores.empty() && steps[0].saves.empty());
  EXPECT_EQ(rig.answers[1].logits, rig.solo(1).logits);
}

TEST(Snapshots, TheyCauseNoPreemptionAndHoldUpNoAdmission) {
  const auto outcome = [](bool caching) {
    Plan plan = hybrid_plan(30, 3, 1);
    plan.prefix_caching = caching;
    plan.snapshot_interval = kPage;
    Rig rig(plan, kPage);
    rig.add(plain_request(4, 37, 0));  // each comes to ten pages
    for (int step = 0; step < 20; ++step) rig.step();
    EXPECT_EQ(rig.scheduler.stats().pages_cached > 4 * kState, caching);
    for (const int flavour : {1, 2}) rig.add(plain_request(36, 5, flavour));
    rig.step();
    const int running = rig.scheduler.stats().running;
    rig.run();
    return std::pair{running, rig.scheduler.stats().preemptions};
  };
  EXPECT_EQ(outcome(true), (std::pair{3, int64_t{0}}));
  EXPECT_EQ(outcome(false), outcome(true));
}

TEST(Snapshots, NoneIsTakenWhileAdmissionWaitsForOneThatIsBeingCopied) {
  Plan plan = hybrid_plan(12, 2);
  plan.snapshot_interval = kPage;
  plan.prefill_chunk = kPage;
  Rig rig(plan, kPage);
  rig.add(plain_request(24, 1));
  ASSERT_FALSE(rig.launch()->saves.empty());
  rig.add(plain_request(7, 1, 1));
  EXPECT_TRUE(rig.launch()->saves.empty());
  EXPECT_EQ(rig.scheduler.stats().waiting, 1);
  rig.commit();
  rig.launch();
  EXPECT_EQ(rig.scheduler.stats().waiting, 0);
  rig.run();
}

TEST(Snapshots, OneBecomesTheStateItselfIfThereIsNoRoomForACopy) {
  Rig rig(hybrid_plan(9, 1), kPage);
  cached_tokens(rig, plain_request(9, 1));
  rig.add(plain_request(30, 6));
  for (const Step& step : rig.run()) EXPECT_TRUE(step.restores.empty());
  EXPECT_EQ(rig.answers[1].cached_tokens, 8);
  EXPECT_EQ(rig.answers[1].tokens, rig.solo(1).tokens);
}

// Every snapshot has gone by the time of a preemption, but others can be taken before the victim comes back.
TEST(Snapshots, APreemptedRequestResumesFromTheBestThatThereIs) {
  Plan plan = hybrid_plan(16, 3, 1);
  plan.prefill_chunk = plan.busy_prefill_chunk = 2;
  Rig rig(plan, kPage);
  const RequestId late = rig.add(prompt_of(8, 10, 0, {8}, 1), true);  // it waits for its mask
  const RequestId hog = rig.add(plain_request(2, 60, 1));
  const RequestId victim = rig.add(prompt_of(8, 9, 2, {0}, 55));
  while (rig.scheduler.stats().preemptions == 0) rig.step();
  const int length = 9 + static_cast<int>(rig.answers[victim].tokens.size());
  rig.cancel(hog);
  rig.allow(late);
  int recomputed = 0;
  for (const Step& step : rig.run()) {
    for (const StepSequence& sequence : step.sequences) {
      recomputed += sequence.prompt_length == 9 ? sequence.tokens.size() : 0;
    }
  }
  EXPECT_EQ(recomputed, length - 8);
  EXPECT_EQ(rig.answers[victim].tokens, rig.solo(victim).tokens);
}

// Each turn ends in a generation prompt of two tokens that the next lacks.
TEST(Snapshots, EachTurnOfAChatReusesTheLastEvenIfThePoolHoldsOnlyOne) {
  for (const int states : {2, 3, 20}) {
    Rig rig(hybrid_plan(28, states), kPage);
    for (int turn = 0, before = 0; turn < 10; ++turn) {
      const int history = 11 * turn + 7;
      EXPECT_EQ(cached_tokens(rig, prompt_of(history, history + 2, turn, {history})), before / kPage * kPage)
          << "turn " << turn << " with room for " << states << " states";
      before = history;
    }
  }
}

TEST(Snapshots, ASystemPromptOutlastsTheTurnsOfALongChat) {
  Rig rig(hybrid_plan(52, 4), kPage);
  for (int history = 30; history < 200; history += 8) {
    cached_tokens(rig, prompt_of(history, history + 2, 0, {16, history}));
  }
  EXPECT_EQ(cached_tokens(rig, prompt_of(16, 30, 1, {16, 28})), 16);
}

TEST(Snapshots, IntervalsGoBeforeTheEndOfAPromptAndItsPagesGoWithTheLast) {
  Plan plan = hybrid_plan(15, 4, 1);
  plan.snapshot_interval = 16;
  plan.session_len = 30 * kPage;
  Rig rig(plan, kPage);
  cached_tokens(rig, prompt_of(41, 41, 0));
  EXPECT_EQ(rig.scheduler.stats().pages_cached, 10 + 3 * kState);
  const auto crowd_with = [&rig](int pages) {
    Request request = plain_request(pages * kPage, 0, 1);
    request.logits = true;
    cached_tokens(rig, request);
    return rig.scheduler.stats().pages_cached;
  };
  EXPECT_EQ(crowd_with(15), 10 + kState);
  EXPECT_EQ(cached_tokens(rig, prompt_of(41, 41, 0)), 40);
  EXPECT_EQ(crowd_with(16), 0);
}

TEST(Snapshots, ShortPromptsDoNotPushOutALongConversationUntilItIsStale) {
  for (const auto& [others, cached] : {std::pair{4, 200}, {40, 0}}) {
    Rig rig(hybrid_plan(53, 3), kPage);
    cached_tokens(rig, prompt_of(201, 201, 0));
    for (int i = 0; i < others; ++i) cached_tokens(rig, plain_request(5, 1, i));
    EXPECT_EQ(cached_tokens(rig, prompt_of(201, 205, 0)), cached);
  }
}

}  // namespace
}  // namespace turbo::test
