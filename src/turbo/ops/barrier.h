#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>

namespace turbo {

// A meeting of a fixed number of threads, which can be held again and again.
class Barrier {
 public:
  explicit Barrier(int threads) : threads_(threads) {}

  // Whether the meeting took place. All threads get the same answer, even if `cancel` comes in the midst of it.
  bool wait();
  // Calls off this meeting and all later ones.
  void cancel();

 private:
  const int threads_;
  std::mutex mutex_;
  std::condition_variable changed_;
  int waiting_ = 0;
  bool cancelled_ = false;
  std::atomic<uint64_t> meetings_{0};
};

}  // namespace turbo
