#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace turbo::cpu {

// Runs loops in parallel, for one caller at a time. Each thread starts on its own run of consecutive tasks, so that
// it streams through memory, and then helps with the others'. Tasks are claimed one by one, and the caller waits for
// tasks, never for threads: a worker that the system has set aside holds up nothing that it has not begun.
class ThreadPool {
 public:
  // The caller is one of the `threads`.
  explicit ThreadPool(int threads);
  ~ThreadPool() { stop(); }

  int threads() const { return static_cast<int>(shares_.size()); }

  // Calls task(0) to task(count - 1). When all have ended, it rethrows the first exception of any.
  template <class Task>
  void run(int64_t count, const Task& task) {
    run(count, &task, [](const void* erased, int64_t index) { (*static_cast<const Task*>(erased))(index); });
  }

 private:
  using Call = void (*)(const void* task, int64_t index);

  // A place to wait for a condition on atomics: spinning over the gaps within a step, and asleep for longer ones.
  class Signal {
   public:
    template <class Condition>
    void wait(const Condition& ready);
    void notify();

   private:
    std::atomic<int> sleepers_{0};
    std::mutex mutex_;
    std::condition_variable changed_;
  };

  struct alignas(64) Share {
    std::atomic<int64_t> unclaimed{0};  // below 0 after a lost race for the last task
    int64_t end = 0;
  };

  void run(int64_t count, const void* task, Call call);
  void claim_tasks(int thread);
  void serve(int thread);
  void stop();

  // The loop in hand. It cannot end while a task is unfinished, so a thread that has claimed one may read these, and
  // its share's end.
  alignas(64) const void* task_ = nullptr;
  Call call_ = nullptr;
  std::atomic<uint64_t> loops_{0};  // posted so far
  std::atomic<bool> stopping_{false};
  std::atomic<bool> failed_{false};
  std::exception_ptr failure_;  // written by whoever set failed_

  alignas(64) std::vector<Share> shares_;
  alignas(64) std::atomic<int64_t> unfinished_{0};
  alignas(64) Signal posted_;
  Signal finished_;
  std::vector<std::thread> workers_;
};

}  // namespace turbo::cpu
