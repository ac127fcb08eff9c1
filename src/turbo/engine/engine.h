#pragma once

#include <functional>
#include <memory>

#include "turbo/core/allocator.h"
#include "turbo/engine/home_process.h"
#include "turbo/engine/outbox.h"
#include "turbo/engine/plan/plan.h"
#include "turbo/engine/request.h"
#include "turbo/engine/schedule/scheduler.h"
#include "turbo/engine/step.h"

namespace turbo {

// Runs the forward loop on a thread of its own. Any thread may call any method, and only `close` waits for a step.
// If the executor throws, or hangs past the plan's step_timeout, that is a fault: every request ends with its message,
// and the engine takes no more.
// In a forked child `submit` and `stats` throw, and the rest do nothing, the destructor included.
class Engine {
 public:
  // With checks on, every page is accounted for whenever the engine falls idle.
  // If `free_host_bytes` is given, a request for logits is refused unless they fit there beside those under way.
  Engine(std::unique_ptr<Executor> executor, const Plan& plan, const Vocabulary& vocabulary, Checks checks,
         std::function<int64_t()> free_host_bytes = nullptr);
  ~Engine();

  // The request's updates go to `outbox`, and exactly one of them has a finish reason.
  // Throws as `make_job` does, DeviceError after a fault, and Error after `close`.
  // With a `guide`, its tokens and its finish reason go there too, and each sample waits for a call of `allow`.
  RequestId submit(const Request& request, std::shared_ptr<Outbox> outbox, std::shared_ptr<Outbox> guide = nullptr);
  // These three ignore a request that has ended.
  void cancel(RequestId id);
  void fail(RequestId id, std::string error);
  // Gives a guided request its next mask: once at first, and once after each update. Up to `rows - 1` more may
  // follow it, for the samples after each of the update's drafts. Each has `count` words. Throws as `make_mask` does.
  void allow(RequestId id, const uint32_t* words, int64_t count, int64_t rows = 1);
  // At least as new as any update that has been posted.
  Stats stats() const;
  // Ends every request with `abort`, stops the loop and destroys the executor. It may be called again.
  // A loop that hangs is left behind, to destroy the executor if it ever comes back.
  void close();

 private:
  class Loop;

  HomeProcess home_;
  Vocabulary vocabulary_;
  int session_len_;
  std::optional<ImagePlan> images_;
  std::shared_ptr<Loop> loop_;  // shared with its thread
};

}  // namespace turbo
