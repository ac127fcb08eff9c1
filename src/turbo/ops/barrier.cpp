#include "turbo/ops/barrier.h"

#include <thread>

namespace turbo {
namespace {

// Enough to save a sleep when the threads run in step. Yielding hands the core over when there are too few.
constexpr int kYields = 64;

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
  for (int turn = 0; turn < kYields; ++turn) {
    if (meetings_ != before) return true;
    std::this_thread::yield();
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
