#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "engine/rig.h"

namespace turbo::test {
namespace {

using Counts = std::vector<int>;

// Each sequence's prompt tokens: 0 for one that decodes.
Counts chunks(const Step& step) {
  Counts counts;
  for (const StepSequence& sequence : step.sequences) counts.push_back(static_cast<int>(sequence.tokens.size()));
  return counts;
}

int prompt_tokens(const std::vector<Step>& steps) {
  int total = 0;
  for (const Step& step : steps) {
    for (const int count : chunks(step)) total += count;
  }
  return total;
}

TEST(Scheduler, ALonePromptGoesInFullChunksAndNoStepIsWasted) {
  Rig rig(plain_plan(200, 64, 3), 64);
  rig.add(plain_request(9000, 3));
  std::vector<Counts> seen;
  for (const Step& step : rig.run()) seen.push_back(chunks(step));
  EXPECT_EQ(seen, (std::vector<Counts>{{4096}, {4096}, {808}, {0}, {0}}));
  EXPECT_EQ(rig.answers[0].tokens, rig.solo(0).tokens);
  EXPECT_EQ(rig.answers[0].finish_reason, FinishReason::length);
}

TEST(Scheduler, LongPromptsHoldUpAStreamByOneSmallChunk) {
  Rig rig(plain_plan(200, 64), 64);
  rig.add(plain_request(4, 100));
  rig.step();
  rig.add(plain_request(1100, 2, 1));
  rig.add(plain_request(1100, 2, 2));
  for (const Counts& step : {Counts{0, 511}, {0, 511}, {0, 78, 433}, {0, 0, 510}, {0, 157}, {0, 0}}) {
    EXPECT_EQ(chunks(rig.step()), step);
  }
}

TEST(Scheduler, SoTheyDoWhileTheStreamWaitsForItsMask) {
  Rig rig(plain_plan(200, 64), 64);
  Request stream = plain_request(4, 100);
  rig.allow(rig.add(stream, true));
  rig.step();
  rig.add(plain_request(5000, 2, 1));
  EXPECT_EQ(chunks(rig.step()), Counts{512});
}

TEST(Scheduler, SoTheyDoUpToTheStreamsLastTokenAndNoLonger) {
  Plan plan = plain_plan(200, 64);
  plan.busy_prefill_chunk = 100;
  Rig rig(plan, 64);
  rig.add(plain_request(4, 3));
  rig.step();
  rig.add(plain_request(9000, 2, 1));
  for (const Counts& step : {Counts{0, 100}, {0, 100}, {4096}}) EXPECT_EQ(chunks(rig.step()), step);
}

TEST(Scheduler, AStepsWorkOnTheQueueIsTheSameWithTenTimesAsManyWaiting) {
  const auto visits = [](int queued) {
    Rig rig(plain_plan(256, 4, 2), 4);
    for (int i = 0; i < queued; ++i) rig.add(plain_request(3, 2, i), true);  // whose masks never come
    for (int i = 0; i < queued; ++i) rig.add(plain_request(9, 12, i));
    for (int step = 0; step < 50; ++step) rig.step();
    return rig.scheduler.queue_visits();
  };
  EXPECT_EQ(visits(1000), visits(10000));
  EXPECT_LE(visits(1000), 50 * 64);
}

TEST(Scheduler, ABurstOfShortPromptsGoesInStepsThatShrinkWithIt) {
  Rig rig(plain_plan(400, 64), 64);
  rig.add(plain_request(128, 100));
  rig.step();
  for (int i = 1; i < 64; ++i) rig.add(plain_request(128, 100, i));
  Counts sizes;
  while (const int tokens = prompt_tokens({rig.step()})) sizes.push_back(tokens);
  EXPECT_GT(sizes.front(), 1024);
  EXPECT_LT(sizes.size(), 63u * 128 / 512 * 2 / 3);
  EXPECT_TRUE(std::is_sorted(sizes.rbegin(), sizes.rend()));
}

TEST(Scheduler, AShortPromptOvertakesLongOnes) {
  Rig rig(plain_plan(800, 64), 64);
  rig.add(plain_request(20000, 1, 0));
  rig.add(plain_request(20000, 1, 1));
  const RequestId brief = rig.add(plain_request(96, 1, 2));
  EXPECT_EQ(chunks(rig.step()), (Counts{4000, 96}));
  EXPECT_EQ(rig.answers[brief].finish_reason, FinishReason::length);
}

TEST(Scheduler, ShortPromptsLeaveALongOneHalfOfEachStep) {
  Rig rig(plain_plan(2000, 64), 64);
  rig.add(plain_request(20000, 1));
  for (int i = 1; i < 200; ++i) rig.add(plain_request(256, 1, i));
  for (int i = 0; i < 9; ++i) EXPECT_EQ(chunks(rig.step()).front(), 2048);
}

TEST(Scheduler, ChunksShrinkWithDepth) {
  Rig rig(plain_plan(1200, 64), 64);
  rig.add(plain_request(70000, 1));
  for (const Step& step : rig.run()) {
    const StepSequence& sequence = step.sequences.front();
    const int expected = sequence.start < 32768 ? 4096 : sequence.start < 65536 ? 2048 : 1366;
    EXPECT_EQ(sequence.token_count(), std::min(expected, 70000 - sequence.start));
  }
}

TEST(Scheduler, ACachedPromptStillRunsItsLastToken) {
  for (const auto& [length, cached] : {std::pair{12, 8}, {13, 12}, {4, 0}}) {
    Rig rig(plain_plan(16, 4), 4);
    rig.add(plain_request(length, 3));
    rig.run();
    rig.add(plain_request(length, 3));
    EXPECT_EQ(prompt_tokens(rig.run()), length - cached);
    EXPECT_EQ(rig.answers[0].cached_tokens, 0);
    EXPECT_EQ(rig.answers[1].cached_tokens, cached);
    EXPECT_EQ(rig.answers[1].tokens, rig.answers[0].tokens);
  }
}

TEST(Scheduler, TheNextTurnReusesTheAnswerEvenIfItsPromptHadATwin) {
  Rig rig(plain_plan(32, 4, 2), 4);
  rig.add(plain_request(8, 2));
  Request request = plain_request(8, 9);
  request.seed = 7;
  rig.add(request);
  rig.run();
  for (const int32_t token : rig.answers[1].tokens) request.prompt.push_back(token);
  rig.add(request);
  rig.run();
  EXPECT_EQ(rig.answers[2].cached_tokens, 16);
}

TEST(Scheduler, PromptsThatArriveTogetherComputeTheirPrefixOnce) {
  Rig rig(plain_plan(800, 64), 64);
  for (int i = 0; i < 10; ++i) rig.add(plain_request(4096, 2));
  EXPECT_EQ(prompt_tokens(rig.run()), 4096 + 9 * 64);
}

TEST(Scheduler, NothingIsCachedWithPrefixCachingOff) {
  Plan plan = plain_plan(16, 4);
  plan.prefix_caching = false;
  Rig rig(plan, 4);
  rig.add(plain_request(13, 3));
  rig.run();
  EXPECT_EQ(rig.scheduler.stats().pages_cached, 0);
}

TEST(Scheduler, NanIsNeverCached) {
  Rig rig(plain_plan(16, 4, 2), 4);
  Request request = plain_request(13, 3);
  request.seed = kCorruptingSeed;
  rig.add(request);
  rig.run();
  EXPECT_EQ(rig.scheduler.stats().pages_cached, 0);
}

TEST(Scheduler, AFailedSampleEndsOnlyItsRequestAndSaysWhy) {
  Rig rig(plain_plan(32, 4, 2), 4);
  std::vector<Request> requests(4, plain_request(5, 6));
  requests[0].prompt[1] = kNanToken;
  for (int token = 0; token < kFakeVocabulary.token_limit; ++token) requests[1].logit_bias[token] = -INFINITY;
  requests[2].seed = kStraySeed;
  for (const Request& request : requests) rig.add(request);
  rig.run();
  EXPECT_EQ(rig.answers[0].error, "the model's logits for position 5 hold a NaN or an infinity");
  EXPECT_EQ(rig.answers[1].error, "every token is banned at position 5");
  EXPECT_EQ(rig.answers[2].error, "the sampler returned token id 32, outside the vocabulary of 32 tokens");
  EXPECT_EQ(rig.answers[2].tokens.size(), 2u);
  for (const RequestId id : {0, 1, 2, 3}) EXPECT_EQ(rig.answers[id].fault, id == 0 || id == 2);
  EXPECT_EQ(rig.answers[3].finish_reason, FinishReason::length);
  EXPECT_EQ(rig.answers[3].tokens, rig.solo(3).tokens);
}

TEST(Scheduler, AStopIsReportedOnceTheStepAfterItHasBeenDropped) {
  Rig rig(plain_plan(16, 4, 2), 4);
  Request request = plain_request(4, 10);
  const int32_t first = solo_answer(request, 64).tokens[0];
  request.stop_ids = {first};
  rig.add(request);
  ASSERT_TRUE(rig.launch() && rig.launch());
  rig.commit();
  EXPECT_FALSE(rig.launch());
  EXPECT_FALSE(rig.answers[0].finish_reason);
  rig.cancel(0);  // too late to change anything
  rig.commit();
  EXPECT_EQ(rig.answers[0].tokens, std::vector<int32_t>{first});
  EXPECT_EQ(rig.answers[0].finish_reason, FinishReason::stop);
  EXPECT_EQ(rig.scheduler.stats().pages_in_use, 0);
}

TEST(Scheduler, StopIdsAreBannedForExactlyTheMinimumLength) {
  Rig rig(plain_plan(16, 4, 2), 4);
  Request request = plain_request(4, 20);
  for (int token = 1; token < kFakeVocabulary.token_limit; ++token) request.stop_ids.push_back(token);
  request.min_new_tokens = 5;
  rig.add(request);
  rig.run();
  const std::vector<int32_t>& tokens = rig.answers[0].tokens;
  ASSERT_EQ(tokens.size(), 6u);
  EXPECT_EQ(std::count(tokens.begin(), tokens.end(), 0), 5);
}

TEST(Scheduler, ACancelledRequestKeepsItsPagesAndLogitsUntilItsStepFinishes) {
  Rig rig(plain_plan(16, 4, 2), 4);
  Request request = plain_request(9, 0);
  request.logits = true;
  rig.add(request);
  rig.launch();
  rig.cancel(0);
  EXPECT_EQ(rig.scheduler.stats().pages_in_use, 3);
  rig.commit();
  EXPECT_EQ(rig.answers[0].finish_reason, FinishReason::abort);
  EXPECT_TRUE(rig.answers[0].logits.empty());
  EXPECT_EQ(rig.scheduler.stats().pages_in_use, 0);
}

TEST(Scheduler, LogitsCoverEveryTokenOfACachedPrompt) {
  Plan plan = plain_plan(16, 4, 2);
  plan.prefill_chunk = 5;
  Rig rig(plan, 4);
  Request request = plain_request(13, 2);
  rig.add(request);
  rig.run();
  request.logits = true;
  rig.add(request);
  rig.run();
  EXPECT_EQ(rig.answers[1].logits.size(), 13u * kFakeVocabulary.size);
  EXPECT_EQ(rig.answers[1].logits, rig.solo(1).logits);
  EXPECT_TRUE(rig.answers[1].tokens.empty());
}

TEST(Scheduler, CachedPrefixesAreEvictedBeforeAnyoneIsPreempted) {
  Rig rig(plain_plan(8, 4), 4);
  rig.add(plain_request(31, 1));
  rig.run();
  rig.add(plain_request(4, 13, 1));
  rig.add(plain_request(4, 13, 2));
  rig.run();
  EXPECT_EQ(rig.scheduler.stats().preemptions, 0);
}

TEST(Scheduler, TheYoungestIsPreemptedOnceAndWaitsForRoom) {
  Rig rig(plain_plan(8, 4, 2), 4);
  rig.add(plain_request(4, 28, 1));
  rig.add(plain_request(4, 28, 2));
  while (!rig.answers[0].finish_reason) rig.step();
  EXPECT_EQ(rig.answers[1].tokens.size(), 13u);  // when each had four pages
  rig.run();
  EXPECT_EQ(rig.scheduler.stats().preemptions, 1);
  for (const RequestId id : {0, 1}) EXPECT_EQ(rig.answers[id].tokens, rig.solo(id).tokens);
  EXPECT_EQ(rig.answers[1].cached_tokens, 0);
}

TEST(Scheduler, AnOverloadedPoolDoesNotThrash) {
  Plan plan = plain_plan(64, 16, 2);
  plan.prefix_caching = false;
  Rig rig(plan, 16);
  for (int i = 0; i < 200; ++i) rig.add(plain_request(40 + i % 50, 30 + i % 70, i));
  int total = 0;
  for (const Request& request : rig.requests) total += static_cast<int>(request.prompt.size() + request.max_new_tokens);
  EXPECT_LT(prompt_tokens(rig.run()), total);
  EXPECT_GT(rig.scheduler.stats().preemptions, 0);
  EXPECT_LT(rig.scheduler.stats().preemptions, 200);
}

TEST(Scheduler, TenThousandWaitingRequestsAreServedOrCancelled) {
  Rig rig(plain_plan(256, 4, 2), 4);
  for (int i = 0; i < 10000; ++i) rig.add(plain_request(3, 2, i));
  for (int i = 1; i < 10000; i += 2) rig.cancel(i);
  EXPECT_EQ(rig.scheduler.stats().waiting, 5000);
  rig.run();
  for (int i = 0; i < 10000; ++i) {
    ASSERT_EQ(rig.answers[i].finish_reason, i % 2 ? FinishReason::abort : FinishReason::length);
  }
}

}  // namespace
}  // namespace turbo::test
