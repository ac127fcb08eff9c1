#include "turbo/ops/barrier.h"

#include <chrono>

namespace turbo {
namespace {

// Enough to save a sleep when the threads run in step. Yielding instead would give a whole time slice to any
// other process that wants the core.
constexpr std::chrono::microseconds kSpinTime{20};

}  // namespace

bool Barrier::wait() {
  std::unique_lock lock(mutex_);
  if (cancelled_) return false;
  const uint64_t before = meetings_;
  if (++waiting_ == threads_) {
    waiting_ = 0;
    ++meetings_;
    changed_.notify_all();
    return true;
  }
  lock.unlock();
  for (const auto end = std::chrono::steady_clock::now() + kSpinTime; std::chrono::steady_clock::now() < end;) {
    if (meetings_ != before) return true;
  }
  lock.lock();
  changed_.wait(lock, [&] { return meetings_ != before || cancelled_; });
  return meetings_ != before;
}

void Barrier::cancel() {
  const std::lock_guard lock(mutex_);
  cancelled_ = true;
  changed_.notify_all();
}

}  // namespace turbo
