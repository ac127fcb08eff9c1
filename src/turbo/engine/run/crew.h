#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace turbo {

// A thread for each rank, of which rank 0's is whichever calls `run`. So a crew of one has no thread of its own.
class Crew {
 public:
  explicit Crew(int size);
  ~Crew() { stop(); }

  // Calls task(rank), which must not throw, for all ranks at once, and waits for them all.
  void run(const std::function<void(int rank)>& task);

 private:
  void serve(int rank);
  void stop();

  std::mutex mutex_;
  std::condition_variable posted_, finished_;
  const std::function<void(int)>* task_ = nullptr;
  uint64_t round_ = 0;
  size_t busy_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace turbo
