#include "turbo/backends/cpu/thread_pool.h"

#include <gtest/gtest.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <random>
#include <string>

#include "turbo/core/error.h"

namespace turbo::cpu {
namespace {

using namespace std::chrono_literals;

template <class Condition>
bool eventually(Condition holds) {
  for (int tries = 0; tries < 30000 && !holds(); ++tries) std::this_thread::sleep_for(1ms);
  return holds();
}

// Every task waits for all the others, so each thread takes one. Returns the workers' ids.
std::vector<long> meet_workers(ThreadPool& pool) {
  std::vector<long> ids(pool.threads());
  std::atomic<int> arrived{0};
  pool.run(pool.threads(), [&](int64_t task) {
    ids[task] = syscall(SYS_gettid);
    ++arrived;
    EXPECT_TRUE(eventually([&] { return arrived == pool.threads(); }));
  });
  ids.erase(std::remove(ids.begin(), ids.end(), syscall(SYS_gettid)), ids.end());
  return ids;
}

bool asleep(long thread) {
  std::string stat;
  std::getline(std::ifstream("/proc/self/task/" + std::to_string(thread) + "/stat"), stat);
  return stat.find(") S ") != std::string::npos;
}

TEST(ThreadPool, RunsEachTaskOnceAndPublishesItsWrites) {
  std::mt19937 random(1);
  for (int threads : {1, 2, 5}) {
    ThreadPool pool(threads);
    for (int round = 0; round < 2000; ++round) {
      std::vector<int> visits(random() % 20);
      pool.run(visits.size(), [&](int64_t task) { ++visits.at(task); });
      ASSERT_EQ(visits, std::vector<int>(visits.size(), 1));
      if (round % 100 == 0) std::this_thread::sleep_for(std::chrono::microseconds(random() % 300));
    }
  }
}

TEST(ThreadPool, IdleWorkersSleepAndWakeForWork) {
  ThreadPool pool(4);
  for (int round = 0; round < 3; ++round) {
    const std::vector<long> workers = meet_workers(pool);
    ASSERT_EQ(workers.size(), 3u);
    for (long worker : workers) EXPECT_TRUE(eventually([&] { return asleep(worker); }));
  }
}

TEST(ThreadPool, AStalledTaskHoldsUpNoOther) {
  ThreadPool pool(2);
  std::atomic<int> done{0};
  pool.run(100, [&](int64_t task) {
    if (task == 0) {
      EXPECT_TRUE(eventually([&] { return done == 99; }));
    }
    ++done;
  });
  EXPECT_EQ(done, 100);
}

TEST(ThreadPool, AWorkersExceptionReachesTheCallerAndThePoolGoesOn) {
  ThreadPool pool(3);
  const auto caller = std::this_thread::get_id();
  std::atomic<int> arrived{0};
  const auto fail_on_workers = [&](int64_t) {
    ++arrived;
    EXPECT_TRUE(eventually([&] { return arrived == 3; }));
    if (std::this_thread::get_id() != caller) fail<ModelError>("planted");
  };
  EXPECT_THROW(pool.run(3, fail_on_workers), ModelError);
  EXPECT_EQ(meet_workers(pool).size(), 2u);
}

TEST(ThreadPool, RefusesNoThreads) { EXPECT_THROW(ThreadPool(0), DeviceError); }

}  // namespace
}  // namespace turbo::cpu
