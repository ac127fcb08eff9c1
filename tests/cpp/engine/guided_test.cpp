// Requests that need a mask for each token: in the scheduler, and through the forward loop.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <ctime>
#include <thread>

#include "engine/client.h"
#include "engine/rig.h"
#include "support/throws.h"

namespace turbo::test {
namespace {

bool has_mask(const Step& step) {
  return std::any_of(step.sequences.begin(), step.sequences.end(),
                     [](const StepSequence& sequence) { return !sequence.masks.empty(); });
}

TEST(Guided, WithoutItsFirstMaskARequestTakesNoSlot) {
  Plan plan = plain_plan(20, 4);
  plan.max_batch_size = 1;
  Rig rig(plan, 4);
  const RequestId guided = rig.add(plain_request(5, 4), true), plain = rig.add(plain_request(5, 2, 1));
  rig.step();
  rig.step();
  EXPECT_EQ(rig.answers[plain].finish_reason, FinishReason::length);
  EXPECT_FALSE(rig.launch());
  rig.run();
  EXPECT_EQ(rig.answers[guided].tokens, rig.solo(guided).tokens);
}

TEST(Guided, AMaskThatTakesUpToAStepGetsEverySecondStep) {
  for (const int steps_in_flight : {1, 2, 3}) {
    Rig rig(plain_plan(100, 4, steps_in_flight), 4);
    rig.add(plain_request(5, 40));
    const RequestId guided = rig.add(plain_request(5, 20, 1), true);
    rig.allow(guided);
    std::string steps;
    while (!rig.scheduler.idle()) {
      if (const std::optional<Step> step = rig.launch()) {
        steps += has_mask(*step) ? 'g' : '-';
        continue;
      }
      if (rig.owed_masks.count(guided)) rig.allow(guided);  // it came while the loop waited for the device
      rig.commit();
    }
    std::string expected;
    for (int token = 0; token < 20; ++token) expected += "g-";
    EXPECT_EQ(steps, expected) << steps_in_flight << " steps in flight";
  }
}

TEST(Guided, ASlowMaskCostsTheOthersTheirOverlapOnce) {
  Rig rig(plain_plan(100, 4, 2), 4);
  const RequestId plain = rig.add(plain_request(5, 30));
  rig.allow(rig.add(plain_request(5, 20, 1), true));
  int unoverlapped = 0;
  while (!rig.answers[plain].finish_reason) {
    if (!rig.launch()) {
      rig.commit();
    } else if (rig.scheduler.steps_in_flight() == 1) {
      ++unoverlapped;
    }
  }
  EXPECT_EQ(unoverlapped, 2);  // with the very first step
}

TEST(Guided, AMaskOutOfTurnFailsItsRequest) {
  Rig rig(plain_plan(20, 4, 2), 4);
  const RequestId plain = rig.add(plain_request(5, 4)), twice = rig.add(plain_request(5, 4), true),
                  early = rig.add(plain_request(5, 4), true);
  for (const RequestId id : {plain, twice, twice, early}) rig.allow(id);
  rig.launch();
  rig.allow(early);
  rig.run();
  for (const Answer& answer : rig.answers) EXPECT_EQ(answer.error, "a mask came that was not asked for");
}

TEST(Guided, AMaskIsCutAtTheTokenLimit) {
  const uint32_t words[] = {5, ~0u, ~0u};
  EXPECT_EQ(make_mask(words, 3, {99, 35}), (TokenMask{5, 7}));
  EXPECT_EQ(make_mask(words, 3, {99, 64}), (TokenMask{5, ~0u}));
  EXPECT_TRUE(throws<RequestError>([&] { make_mask(words, 2, {99, 65}); }, "at least 3 words for 65 tokens, found 2"));
}

TEST(Guided, AMinimumLengthGivesWayOnlyIfNothingElseIsAllowed) {
  Request request = plain_request(5, 10);
  request.stop_ids = {1, 39};  // the second is beyond the mask
  request.min_new_tokens = 3;
  request.logit_bias = {{2, -INFINITY}, {3, -5}};
  const Job job = make_job(request, kFakeVocabulary, 100);
  const auto until = [&](uint32_t mask) { return sampling_under({mask}, job.sampling, 7)->biases[0].until; };
  EXPECT_EQ(until(0b0010), 0);
  EXPECT_EQ(until(0b0110), 0);
  EXPECT_EQ(until(0b1010), 8);
  EXPECT_EQ(until(0b0011), 8);
}

class GuidedEngine : public testing::Test {
 protected:
  RequestId submit(const Request& request) {
    const RequestId id = engine.submit(request, reader.outbox, guide.outbox);
    allow(id, request);
    return id;
  }

  void allow(RequestId id, const Request& request) {
    const uint32_t mask = fake_mask(request, guide.answers[id].tokens);
    engine.allow(id, &mask, 1);
  }

  const Plan plan = plain_plan(6, kPageTokens, 2);
  Engine engine{std::make_unique<FakeDevice>(plan, kPageTokens), plan, kFakeVocabulary, Checks::on};
  Client reader, guide;
};

TEST_F(GuidedEngine, TheGuideGetsEveryTokenThoughNobodyReads) {
  std::vector<Request> requests;
  for (int i = 0; i < 12; ++i) submit(requests.emplace_back(plain_request(1 + 13 * i, 100, i % 3)));
  for (size_t open = requests.size(); open > 0;) {
    ASSERT_TRUE(readable(*guide.outbox, 300'000));
    for (const Update& update : guide.outbox->take()) {
      guide.answers[update.request].add(update);
      open -= update.finish_reason.has_value();
      allow(update.request, requests[update.request]);
    }
  }
  for (size_t id = 0; id < requests.size(); ++id) {
    EXPECT_EQ(reader.await(id).tokens, solo_answer(requests[id], plan.session_len, true).tokens);
    EXPECT_EQ(reader.await(id).tokens, guide.answers[id].tokens);
  }
}

TEST_F(GuidedEngine, TheLoopSleepsForWantOfMasksAndWakesToEndARequest) {
  for (RequestId id = 0; id < 3; ++id) guide.await_tokens(submit(plain_request(5, 100)), 1);
  const std::clock_t before = std::clock();  // processor time, which other processes do not add to
  std::this_thread::sleep_for(std::chrono::milliseconds(200));
  EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 20);

  engine.cancel(0);
  EXPECT_EQ(reader.await(0).finish_reason, FinishReason::abort);
  engine.fail(1, "no such rule");
  EXPECT_EQ(reader.await(1).error, "no such rule");
  engine.close();
  for (RequestId id = 0; id < 3; ++id) EXPECT_EQ(guide.await(id).finish_reason, reader.await(id).finish_reason);
}

TEST_F(GuidedEngine, ARequestForLogitsIsRefused) {
  Request request = plain_request(5, 0);
  request.logits = true;
  EXPECT_TRUE(throws<RequestError>([&] { submit(request); }, "cannot be guided"));
}

}  // namespace
}  // namespace turbo::test
