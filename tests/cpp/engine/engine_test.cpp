#include "turbo/engine/engine.h"

#include <gtest/gtest.h>
#include <sys/wait.h>

#include <atomic>
#include <csignal>
#include <functional>
#include <future>
#include <thread>

#include "engine/client.h"
#include "support/throws.h"

namespace turbo::test {
namespace {

// Calls a function on the loop's thread before each launch and each finish.
class HookedDevice : public FakeDevice {
 public:
  HookedDevice(const Plan& plan, std::function<void()> hook) : FakeDevice(plan, kPageTokens), hook_(std::move(hook)) {}

  void launch(const Step& step) override {
    hook_();
    FakeDevice::launch(step);
  }
  StepResult finish() override {
    hook_();
    return FakeDevice::finish();
  }

 private:
  std::function<void()> hook_;
};

std::unique_ptr<Engine> start(const Plan& plan, std::function<void()> hook = [] {}) {
  return std::make_unique<Engine>(std::make_unique<HookedDevice>(plan, std::move(hook)), plan, kFakeVocabulary,
                                  Checks::on);
}

// With this plan, it would outlast any test.
Plan roomy_plan() { return plain_plan(16384, kPageTokens, 2); }
Request endless_request() { return plain_request(3, 1 << 20); }

TEST(Engine, ThreadsThatShareItGetTheirSoloAnswers) {
  const Plan plan = plain_plan(12, kPageTokens, 2);
  const auto engine = start(plan);
  std::vector<std::thread> threads;
  for (int thread = 0; thread < 4; ++thread) {
    threads.emplace_back([&, thread] {
      Client client;
      std::map<RequestId, Request> kept;
      std::vector<RequestId> cancelled;
      for (int i = 0; i < 20; ++i) {
        const Request request = plain_request(1 + 13 * i, 150, (thread + i) % 3);
        const RequestId id = engine->submit(request, client.outbox);
        if (i % 5 == 0) {
          client.await_tokens(id, i);
          engine->cancel(id);
          cancelled.push_back(id);
        } else {
          kept[id] = request;
        }
        EXPECT_LE(engine->stats().pages_in_use, plan.pages);
      }
      for (const auto& [id, request] : kept) {
        EXPECT_EQ(client.await(id).tokens, solo_answer(request, plan.session_len).tokens);
      }
      for (const RequestId id : cancelled) EXPECT_NE(client.await(id).finish_reason, FinishReason::error);
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(engine->stats().pages_in_use, 0);
}

TEST(Engine, StatsAreIdleAsSoonAsTheLastUpdateIsSeen) {
  const auto engine = start(plain_plan(8, kPageTokens, 3));
  Client client;
  for (int i = 0; i < 200; ++i) {
    Request request = plain_request(70, 400, i);
    request.stop_ids = {1, 2, 3, 4, 5, 6, 7, 8};
    ASSERT_EQ(client.await(engine->submit(request, client.outbox)).finish_reason, FinishReason::stop);
    const Stats stats = engine->stats();
    ASSERT_EQ(stats.running + stats.waiting + stats.pages_in_use, 0);
    ASSERT_GT(stats.pages_cached, 0);
  }
}

TEST(Engine, CallsDoNotWaitForAStep) {
  std::promise<void> entered, released;
  bool first = true;
  const auto engine = start(roomy_plan(), [&] {
    if (!std::exchange(first, false)) return;
    entered.set_value();
    released.get_future().wait();
  });
  Client client;
  const RequestId running = engine->submit(endless_request(), client.outbox);
  entered.get_future().wait();
  const RequestId waiting = engine->submit(endless_request(), client.outbox);
  EXPECT_EQ(engine->stats().running, 1);
  EXPECT_EQ(engine->stats().waiting, 1);
  for (const RequestId id : {running, waiting, RequestId{99}}) engine->cancel(id);
  released.set_value();
  for (const RequestId id : {running, waiting}) EXPECT_EQ(client.await(id).finish_reason, FinishReason::abort);
  EXPECT_EQ(engine->stats().pages_in_use, 0);
}

TEST(Engine, GoesOnServingAfterABadRequest) {
  const auto engine = start(plain_plan(2, kPageTokens));
  Client client;
  EXPECT_THROW(engine->submit(plain_request(128, 1), client.outbox), RequestError);
  EXPECT_EQ(client.await(engine->submit(plain_request(5, 0), client.outbox)).finish_reason, FinishReason::length);
  EXPECT_EQ(client.await(engine->submit(plain_request(120, 100), client.outbox)).tokens.size(), 8u);
}

TEST(Engine, RefusesLogitsThatTheHostHasNoRoomFor) {
  const Plan plan = plain_plan(2, kPageTokens);
  Engine engine(std::make_unique<FakeDevice>(plan, kPageTokens), plan, kFakeVocabulary, Checks::on,
                [] { return 10 * kFakeVocabulary.size * sizeof(float); });
  Client client;
  Request request = plain_request(11, 0);
  request.logits = true;
  EXPECT_THROW(engine.submit(request, client.outbox), OutOfMemoryError);
  request.prompt.pop_back();
  EXPECT_EQ(client.await(engine.submit(request, client.outbox)).logits, solo_answer(request, plan.session_len).logits);
}

TEST(Engine, LogitsThatAreUnderWayCountAgainstTheHostsMemory) {
  const Plan plan = plain_plan(2, kPageTokens);
  std::promise<void> go;
  Engine engine(std::make_unique<HookedDevice>(plan, [gate = go.get_future().share()] { gate.wait(); }), plan,
                kFakeVocabulary, Checks::on, [] { return 10 * kFakeVocabulary.size * sizeof(float); });
  Client client;
  Request request = plain_request(6, 0);
  request.logits = true;
  const RequestId first = engine.submit(request, client.outbox);
  EXPECT_TRUE(
      throws<OutOfMemoryError>([&] { engine.submit(request, client.outbox); }, "earlier requests need 960 bytes"));
  go.set_value();
  EXPECT_EQ(client.await(first).finish_reason, FinishReason::length);
  EXPECT_EQ(client.await(engine.submit(request, client.outbox)).finish_reason, FinishReason::length);
}

TEST(Engine, AFaultAtAnyCallFailsEveryRequestWithItsMessage) {
  for (int fatal_call = 0; fatal_call < 6; ++fatal_call) {
    Plan plan = roomy_plan();
    plan.max_batch_size = 2;
    std::promise<void> submitted;
    int calls = 0;
    const auto engine = start(plan, [&] {
      if (calls == 0) submitted.get_future().wait();
      if (calls++ == fatal_call) throw std::logic_error("the card fell off the bus");
    });
    Client client;
    for (int i = 0; i < 4; ++i) engine->submit(endless_request(), client.outbox);
    submitted.set_value();
    for (RequestId id = 0; id < 4; ++id) {
      EXPECT_EQ(client.await(id).finish_reason, FinishReason::error);
      EXPECT_EQ(client.await(id).error, "the card fell off the bus");
    }
    EXPECT_EQ(engine->stats().pages_in_use, 0);
    EXPECT_THROW(engine->submit(endless_request(), client.outbox), DeviceError);
  }
}

TEST(Engine, SurvivesAnExceptionOfAnyType) {
  const auto engine = start(roomy_plan(), [] { throw 7; });
  Client client;
  EXPECT_EQ(client.await(engine->submit(endless_request(), client.outbox)).finish_reason, FinishReason::error);
}

TEST(Engine, ClosingFromManyThreadsAbortsEveryRequestAndFreesTheExecutor) {
  Plan plan = roomy_plan();
  plan.max_batch_size = 2;
  const auto witness = std::make_shared<int>();
  const auto engine = start(plan, [witness] {});
  Client client;
  for (int i = 0; i < 4; ++i) engine->submit(endless_request(), client.outbox);
  client.await_tokens(0, 5);
  std::vector<std::thread> threads;
  for (int i = 0; i < 3; ++i) {
    threads.emplace_back([&] {
      engine->close();
      EXPECT_EQ(witness.use_count(), 1);
    });
  }
  for (std::thread& thread : threads) thread.join();
  client.read();
  for (RequestId id = 0; id < 4; ++id) EXPECT_EQ(client.answers[id].finish_reason, FinishReason::abort);
  EXPECT_THROW(engine->submit(endless_request(), client.outbox), Error);
  EXPECT_EQ(engine->stats().running, 0);
}

TEST(Engine, ARequestThatRacesWithCloseIsRefusedOrEnded) {
  for (int round = 0; round < 30; ++round) {
    const auto engine = start(plain_plan(8, kPageTokens, 2));
    Client client;
    std::vector<RequestId> accepted;
    std::thread closer([&] { engine->close(); });
    try {
      while (accepted.size() < 500) accepted.push_back(engine->submit(endless_request(), client.outbox));
    } catch (const Error& error) {
      EXPECT_STREQ(error.what(), "the engine is closed");
    }
    closer.join();
    for (const RequestId id : accepted) EXPECT_NE(client.await(id).finish_reason, FinishReason::error);
  }
}

TEST(Engine, KeepsSignalsOffItsThread) {
  const auto blocks_interrupts = [] {
    sigset_t mask;
    pthread_sigmask(SIG_BLOCK, nullptr, &mask);
    return sigismember(&mask, SIGINT) == 1;
  };
  const bool before = blocks_interrupts();
  std::atomic<bool> on_loop = false;
  const auto engine = start(roomy_plan(), [&] { on_loop = blocks_interrupts(); });
  Client client;
  client.await(engine->submit(plain_request(3, 1), client.outbox));
  EXPECT_TRUE(on_loop);
  EXPECT_EQ(blocks_interrupts(), before);
}

TEST(Engine, AForkedChildIsRefusedAndCanDestroyIt) {
  auto engine = start(roomy_plan());
  Client client;
  client.await(engine->submit(plain_request(3, 5), client.outbox));
  const pid_t child = fork();
  if (child == 0) {
    int refusals = 0;
    const auto attempt = [&](const std::function<void()>& use) {
      try {
        use();
      } catch (const Error&) {
        ++refusals;
      }
    };
    attempt([&] { engine->submit(endless_request(), client.outbox); });
    attempt([&] { engine->stats(); });
    attempt([&] { client.outbox->take(); });
    engine->cancel(0);
    engine.reset();
    _exit(refusals == 3 ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(client.await(engine->submit(plain_request(3, 5), client.outbox)).tokens.size(), 5u);
}

}  // namespace
}  // namespace turbo::test
