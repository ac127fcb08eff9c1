#include "turbo/engine/watchdog.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <utility>

namespace turbo {
namespace {

// A suspension counts as one nap, so a nap is a small part of any limit.
constexpr double kLongestNap = 0.05, kShortestNap = 0.001;  // seconds
constexpr int kFewestNaps = 8;

}  // namespace

Watchdog::Watchdog() : thread_([this] { run(); }) { pthread_setname_np(thread_.native_handle(), "turbo watchdog"); }

Watchdog::~Watchdog() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

bool Watchdog::watch(double seconds, const std::function<void()>& work, const std::function<void()>& alarm) {
  {
    const std::lock_guard lock(mutex_);
    alarm_ = &alarm;
    seconds_ = seconds;
    ++calls_;
    if (asleep_) wake_.notify_one();
  }
  try {
    work();
  } catch (...) {
    disarm();
    throw;
  }
  return disarm();
}

bool Watchdog::disarm() {
  const std::lock_guard lock(mutex_);
  return std::exchange(alarm_, nullptr) != nullptr;
}

void Watchdog::run() {
  std::unique_lock lock(mutex_);
  for (double waited = 0;;) {
    asleep_ = true;
    wake_.wait(lock, [this] { return stopping_ || alarm_; });
    asleep_ = false;
    const uint64_t call = calls_;
    const std::chrono::duration<double> nap(std::clamp(seconds_ / kFewestNaps, kShortestNap, kLongestNap));
    if (wake_.wait_for(lock, nap, [this] { return stopping_; })) return;
    waited = alarm_ && calls_ == call ? waited + nap.count() : 0;
    if (waited < seconds_) continue;
    waited = 0;
    try {
      (*std::exchange(alarm_, nullptr))();
    } catch (const std::bad_alloc&) {
      // The host has no memory even for a message.
    }
  }
}

}  // namespace turbo
