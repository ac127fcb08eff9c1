#pragma once

#include <mutex>
#include <unordered_map>
#include <vector>

#include "turbo/engine/home_process.h"
#include "turbo/engine/request.h"

namespace turbo {

// Where the forward loop leaves updates for a reader on another thread. Any number of one engine's requests may share
// it. It has no bound, so a slow reader never holds up the loop: a request's waiting updates merge into one.
class Outbox {
 public:
  Outbox();
  ~Outbox();
  Outbox(const Outbox&) = delete;
  Outbox& operator=(const Outbox&) = delete;

  // Readable exactly while updates wait.
  int descriptor() const { return descriptor_; }
  void post(Update update);
  // Never waits for an update.
  std::vector<Update> take();

 private:
  HomeProcess home_;
  int descriptor_;  // an eventfd
  std::mutex mutex_;
  std::vector<Update> updates_;
  std::unordered_map<RequestId, size_t> places_;  // in `updates_`
};

}  // namespace turbo
