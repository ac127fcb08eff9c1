#include "turbo/backends/cpu/thread_pool.h"

#include <chrono>
#include <utility>

#include "turbo/core/error.h"
#include "turbo/core/math.h"

namespace turbo::cpu {
namespace {

// A few times what it costs to sleep and be woken.
constexpr std::chrono::microseconds kSpinTime{100};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

template <class Condition>
void ThreadPool::Signal::wait(const Condition& ready) {
  if (ready()) return;
  for (const auto end = std::chrono::steady_clock::now() + kSpinTime; std::chrono::steady_clock::now() < end;) {
    relax();
    if (ready()) return;
  }
  std::unique_lock lock(mutex_);
  ++sleepers_;  // the atomics are sequentially consistent: either `notify` sees this, or `ready` sees its change
  changed_.wait(lock, ready);
  --sleepers_;
}

void ThreadPool::Signal::notify() {
  if (sleepers_ == 0) return;
  std::unique_lock lock(mutex_);  // waits out a sleeper that is between its test and its sleep
  lock.unlock();
  changed_.notify_all();
}

ThreadPool::ThreadPool(int threads) {
  require<DeviceError>(threads >= 1, "threads: expected at least 1, found ", threads);
  try {
    shares_ = std::vector<Share>(threads);
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { serve(thread); });
  } catch (const std::exception& error) {
    stop();
    fail<DeviceError>("could start only ", workers_.size() + 1, " of ", threads, " threads: ", error.what());
  }
}

void ThreadPool::run(int64_t count, const void* task, Call call) {
  if (count == 1) return call(task, 0);
  task_ = task;
  call_ = call;
  unfinished_.store(count, std::memory_order_relaxed);
  int64_t first = 0;
  for (int thread = 0; thread < threads(); ++thread) {
    Share& share = shares_[thread];
    share.end = ceil_div(count * (thread + 1), threads());
    share.unclaimed.store(share.end - std::exchange(first, share.end), std::memory_order_release);
  }
  ++loops_;
  posted_.notify();
  claim_tasks(0);
  finished_.wait([this] { return unfinished_ == 0; });
  if (failed_) {
    failed_ = false;
    std::rethrow_exception(std::exchange(failure_, nullptr));
  }
}

void ThreadPool::claim_tasks(int thread) {
  int64_t done = 0;
  for (int offset = 0; offset < threads(); ++offset) {
    Share& share = shares_[(thread + offset) % threads()];
    for (int64_t left; share.unclaimed > 0 && (left = share.unclaimed--) > 0; ++done) {
      try {
        call_(task_, share.end - left);
      } catch (...) {
        if (!failed_.exchange(true)) failure_ = std::current_exception();
      }
    }
  }
  if (done > 0 && (unfinished_ -= done) == 0) finished_.notify();
}

void ThreadPool::serve(int thread) {
  for (uint64_t seen = 0; !stopping_;) {
    posted_.wait([&] { return loops_ != seen || stopping_; });
    seen = loops_;
    claim_tasks(thread);
  }
}

void ThreadPool::stop() {
  stopping_ = true;
  posted_.notify();
  for (std::thread& worker : workers_) worker.join();
}

}  // namespace turbo::cpu
