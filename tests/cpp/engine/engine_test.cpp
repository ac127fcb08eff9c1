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
      EXPECT_TRUE(client.await(id).fault);
    }
    EXPECT_EQ(engine->stats().pages_in_use, 0);
    EXPECT_THROW(engine->submit(endless_request(), client.outbox), DeviceError);
  }
}

// What a hook holds. It tells when the executor has gone, and can hold that up.
struct Witness {
  ~Witness() {
    if (release.valid()) release.wait();
    gone.set_value();
  }

  std::shared_future<void> release;
  std::promise<void> gone;
};

TEST(Engine, AStepThatHangsFailsEveryRequestAndIsLeftBehind) {
  for (const int hanging_call : {0, 2}) {  // a launch and a finish
    Plan plan = roomy_plan();
    plan.max_batch_size = 2;
    plan.step_timeout = 0.25;
    std::promise<void> release;
    auto witness = std::make_shared<Witness>();
    const std::future<void> gone = witness->gone.get_future();
    auto engine = start(plan, [=, held = std::move(witness), gate = release.get_future().share(), calls = 0]() mutable {
      if (calls++ == hanging_call) gate.wait();
    });
    Client client;
    RequestId accepted = 0;
    try {
      for (; accepted < 4; ++accepted) engine->submit(endless_request(), client.outbox);
    } catch (const DeviceError&) {
      // This thread was slower than the watchdog.
    }
    const std::string message = "a step did not finish within step_timeout (0.25 s)";
    for (RequestId id = 0; id < accepted; ++id) {
      EXPECT_EQ(client.await(id).finish_reason, FinishReason::error);
      EXPECT_EQ(client.await(id).error, message);
    }
    EXPECT_EQ(engine->stats().fault, message);
    EXPECT_TRUE(throws<DeviceError>([&] { engine->submit(endless_request(), client.outbox); }, message));
    engine->close();
    engine.reset();
    release.set_value();
    gone.wait();
    EXPECT_FALSE(readable(*client.outbox));
  }
}

TEST(Engine, ReadersHearOfAFaultThoughTheExecutorCannotBeDestroyed) {
  Plan plan = roomy_plan();
  plan.step_timeout = 1;
  std::promise<void> release;
  auto witness = std::make_shared<Witness>();
  witness->release = release.get_future().share();
  const std::future<void> gone = witness->gone.get_future();
  auto engine = start(plan, [held = std::move(witness)] { throw std::logic_error("the card fell off the bus"); });
  Client client;
  EXPECT_EQ(engine->stats().fault, std::nullopt);
  EXPECT_EQ(client.await(engine->submit(endless_request(), client.outbox)).error, "the card fell off the bus");
  engine->close();
  EXPECT_EQ(engine->stats().fault, "the card fell off the bus");
  engine.reset();
  release.set_value();
  gone.wait();
}

TEST(Engine, TheTimeInTheQueueEndsAtTheFirstAdmission) {
  using std::chrono::steady_clock;
  const auto seconds_since = [](steady_clock::time_point then) {
    return std::chrono::duration<double>(steady_clock::now() - then).count();
  };
  Plan plan = roomy_plan();
  plan.max_batch_size = 1;
  const auto engine = start(plan);
  Client client;
  const steady_clock::time_point first_call = steady_clock::now();
  const RequestId running = engine->submit(endless_request(), client.outbox);
  const RequestId waiting = engine->submit(plain_request(3, 5), client.outbox);
  const RequestId never_admitted = engine->submit(endless_request(), client.outbox);
  const steady_clock::time_point queued = steady_clock::now();
  client.await_tokens(running, 1);
  const double until_first_token = seconds_since(first_call);
  engine->cancel(never_admitted);
  client.await_tokens(running, client.answers[running].tokens.size() + 100);
  const double blocked = seconds_since(queued);
  engine->cancel(running);
  EXPECT_GT(client.await(running).queued_seconds, 0);
  EXPECT_LE(client.await(running).queued_seconds, until_first_token);
  EXPECT_GE(client.await(waiting).queued_seconds, blocked);
  EXPECT_EQ(client.await(never_admitted).queued_seconds, 0);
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
