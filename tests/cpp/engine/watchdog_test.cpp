#include "turbo/engine/watchdog.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <cmath>
#include <csignal>
#include <future>

namespace turbo {
namespace {

using namespace std::chrono_literals;

TEST(Watchdog, RingsDuringEachCallThatHangsAndNoOther) {
  Watchdog watchdog;
  for (int round = 0; round < 3; ++round) {
    std::promise<void> rung;
    const auto start = std::chrono::steady_clock::now();
    EXPECT_FALSE(watchdog.watch(0.02, [&] { rung.get_future().wait(); }, [&] { rung.set_value(); }));
    EXPECT_GE(std::chrono::steady_clock::now() - start, 19ms);
    EXPECT_TRUE(watchdog.watch(INFINITY, [] { std::this_thread::sleep_for(5ms); }, [] { FAIL(); }));
  }
}

TEST(Watchdog, CountsNeitherEarlierCallsNorTheTimeAfterOneThatThrew) {
  Watchdog watchdog;
  const auto alarm = [] { FAIL(); };
  for (int call = 0; call < 120; ++call)
    EXPECT_TRUE(watchdog.watch(1, [] { std::this_thread::sleep_for(10ms); }, alarm));
  EXPECT_THROW(watchdog.watch(0.5, [] { throw 7; }, alarm), int);
  std::this_thread::sleep_for(700ms);
}

// A suite of this name runs first, while the process has one thread and so may start more after a fork.
TEST(WatchdogDeathTest, DoesNotCountTheTimeThatTheProcessWasSuspended) {
  const auto suspend = [] {
    std::this_thread::sleep_for(60ms);  // for the watchdog to begin a nap
    raise(SIGSTOP);
    std::this_thread::sleep_for(60ms);
  };
  const pid_t child = fork();
  if (child == 0) _exit(Watchdog().watch(1, suspend, [] {}) ? 0 : 1);
  int status = -1;
  waitpid(child, &status, WUNTRACED);
  ASSERT_TRUE(WIFSTOPPED(status));
  std::this_thread::sleep_for(1200ms);
  kill(child, SIGCONT);
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace turbo
