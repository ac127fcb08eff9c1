#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

namespace turbo {

// A thread that notices when a call hangs. It counts its own short naps and reads no clock, so the time for which the
// process was suspended does not count. One thread at a time may use it.
class Watchdog {
 public:
  Watchdog();
  ~Watchdog();

  // Calls `work`. If that takes longer than `seconds`, the watchdog's thread calls `alarm` meanwhile, and the result is
  // false. This returns or throws only when no alarm is running.
  bool watch(double seconds, const std::function<void()>& work, const std::function<void()>& alarm);

 private:
  void run();
  bool disarm();

  std::mutex mutex_;  // held during an alarm
  std::condition_variable wake_;
  const std::function<void()>* alarm_ = nullptr;  // set while a call is watched, until it has rung
  double seconds_ = 0;
  uint64_t calls_ = 0;
  bool asleep_ = false;  // until the next call; while it naps, a call need not wake it
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace turbo
