#include "turbo/engine/run/crew.h"

#include <pthread.h>

namespace turbo {

Crew::Crew(int size) {
  try {
    for (int rank = 1; rank < size; ++rank) threads_.emplace_back(&Crew::serve, this, rank);
  } catch (...) {
    stop();
    throw;
  }
}

void Crew::run(const std::function<void(int)>& task) {
  if (threads_.empty()) return task(0);
  std::unique_lock lock(mutex_);
  task_ = &task;
  busy_ = threads_.size();
  ++round_;
  lock.unlock();
  posted_.notify_all();
  task(0);
  lock.lock();
  finished_.wait(lock, [this] { return busy_ == 0; });
}

void Crew::serve(int rank) {
  pthread_setname_np(pthread_self(), "turbo rank");
  std::unique_lock lock(mutex_);
  for (uint64_t served = 0;; ++served) {
    posted_.wait(lock, [&] { return stopping_ || round_ > served; });
    if (stopping_) return;
    lock.unlock();
    (*task_)(rank);
    lock.lock();
    if (--busy_ == 0) finished_.notify_one();
  }
}

void Crew::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  posted_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

}  // namespace turbo
