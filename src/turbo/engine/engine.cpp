#include "turbo/engine/engine.h"

#include <pthread.h>

#include <condition_variable>
#include <csignal>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "turbo/core/error.h"

namespace turbo {
namespace {

// A thread that starts meanwhile inherits the mask, so Ctrl-C goes to a thread that can act on it.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t blocked;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&blocked, fault);  // crash handlers need them
    pthread_sigmask(SIG_BLOCK, &blocked, &previous_);
  }
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

 private:
  sigset_t previous_;
};

}  // namespace

class Engine::Loop {
 public:
  Loop(std::unique_ptr<Executor> executor, const Plan& plan, const Vocabulary& vocabulary, Checks checks,
       std::function<int64_t()> free_host_bytes)
      : checks_(checks),
        scheduler_(plan, vocabulary),
        executor_(std::move(executor)),
        free_host_bytes_(std::move(free_host_bytes)),
        stats_(scheduler_.stats()) {
    const SignalsBlocked blocked;
    thread_ = std::thread([this] { run(); });
  }

  RequestId submit(Job job, std::shared_ptr<Outbox> outbox) {
    const std::lock_guard lock(mutex_);
    if (fault_) fail<DeviceError>("the engine has stopped after a fault: ", *fault_);
    require(!closing_, "the engine is closed");
    if (job.logits.values && free_host_bytes_) require_room_for(job.logits);
    const RequestId id = next_id_++;
    readers_.emplace(id, Reader{std::move(outbox), job.logits.bytes()});
    inbox_.arrivals.emplace(id, std::move(job));
    ++stats_.waiting;
    wake_.notify_one();
    return id;
  }

  void cancel(RequestId id) {
    const std::lock_guard lock(mutex_);
    if (readers_.count(id) > 0) inbox_.cancellations.push_back(id);
  }

  Stats stats() {
    const std::lock_guard lock(mutex_);
    return stats_;
  }

  void close() {
    {
      const std::lock_guard lock(mutex_);
      closing_ = true;
      wake_.notify_one();
    }
    const std::lock_guard lock(join_mutex_);
    if (thread_.joinable()) thread_.join();
  }

 private:
  struct Inbox {
    std::map<RequestId, Job> arrivals;
    std::vector<RequestId> cancellations;
  };

  struct Reader {
    std::shared_ptr<Outbox> outbox;
    int64_t logit_bytes = 0;
    int cached_tokens = 0;  // as last reported
  };

  // The system grants more than it has, and would kill the process as the logits arrive. Until they do, it counts
  // their memory as free, so what earlier requests are still owed is taken off.
  void require_room_for(const Logits& logits) const {
    int64_t owed = 0;
    for (const auto& [id, reader] : readers_) owed += reader.logit_bytes;
    const int64_t free = free_host_bytes_();
    require<OutOfMemoryError>(logits.bytes() + owed <= free, "the logits of ", logits.tokens, " tokens need ",
                              format_bytes(logits.bytes()), " of host memory, and ", format_bytes(free), " is free",
                              owed > 0 ? ", of which earlier requests need " + format_bytes(owed) : "");
  }

  // The forward loop. It launches steps for as long as the scheduler has them, and only then waits for the oldest.
  void serve() {
    while (receive()) {
      const std::optional<Step> step = scheduler_.schedule();
      deliver();
      if (step) {
        executor_->launch(*step);
      } else if (scheduler_.steps_in_flight() > 0) {
        scheduler_.commit(executor_->finish());
        deliver();
      }
      if (checks_ != Checks::off && scheduler_.idle()) scheduler_.audit();
    }
    while (scheduler_.steps_in_flight() > 0) scheduler_.commit(executor_->finish());
    deliver();
  }

  // Passes arrivals and cancellations to the scheduler, and sleeps while it has no work. False means "close".
  bool receive() {
    std::unique_lock lock(mutex_);
    wake_.wait(lock, [&] { return closing_ || !inbox_.arrivals.empty() || !scheduler_.idle(); });
    if (closing_) return false;
    Inbox inbox = std::exchange(inbox_, {});
    lock.unlock();
    for (auto& [id, job] : inbox.arrivals) scheduler_.add(id, std::move(job));
    for (const RequestId id : inbox.cancellations) scheduler_.cancel(id);
    return true;
  }

  // Under one lock, so that whoever sees an update then gets stats that include it.
  void deliver() {
    const std::lock_guard lock(mutex_);
    stats_ = scheduler_.stats();
    stats_.waiting += static_cast<int>(inbox_.arrivals.size());
    for (Update& update : scheduler_.take_updates()) {
      const RequestId id = update.request;
      const bool last = update.finish_reason.has_value();
      Reader& reader = readers_.at(id);
      reader.cached_tokens = update.cached_tokens;
      reader.outbox->post(std::move(update));
      if (last) readers_.erase(id);
    }
  }

  void run() {
    pthread_setname_np(pthread_self(), "turbo loop");
    try {
      try {
        serve();
        shut_down(std::nullopt);
      } catch (const std::exception& error) {
        shut_down(error.what());
      } catch (...) {
        shut_down("an exception of unknown type");
      }
    } catch (const std::bad_alloc&) {
      // The host has no memory even for a message. The process is still the caller's to end.
    }
  }

  // It asks nothing of the scheduler, which may be what threw.
  void shut_down(std::optional<std::string> fault) {
    executor_.reset();
    const std::lock_guard lock(mutex_);
    closing_ = true;
    fault_ = std::move(fault);
    inbox_ = {};
    stats_.running = stats_.waiting = stats_.pages_in_use = stats_.pages_cached = 0;
    for (const auto& [id, reader] : std::exchange(readers_, {})) {
      Update update;
      update.request = id;
      update.cached_tokens = reader.cached_tokens;
      update.finish_reason = fault_ ? FinishReason::error : FinishReason::abort;
      update.error = fault_.value_or("");
      reader.outbox->post(std::move(update));
    }
  }

  // These belong to the loop's thread.
  Checks checks_;
  Scheduler scheduler_;  // it owns the host memory that steps write logits to, so it outlives the executor
  std::unique_ptr<Executor> executor_;

  std::mutex mutex_;  // guards this group, and is never held during a step
  std::function<int64_t()> free_host_bytes_;
  std::condition_variable wake_;
  Inbox inbox_;
  std::map<RequestId, Reader> readers_;  // of the requests that have not ended
  RequestId next_id_ = 0;
  Stats stats_;
  bool closing_ = false;
  std::optional<std::string> fault_;

  std::mutex join_mutex_;
  std::thread thread_;
};

Engine::Engine(std::unique_ptr<Executor> executor, const Plan& plan, const Vocabulary& vocabulary, Checks checks,
               std::function<int64_t()> free_host_bytes)
    : vocabulary_(vocabulary),
      session_len_(plan.session_len),
      loop_(std::make_unique<Loop>(std::move(executor), plan, vocabulary, checks, std::move(free_host_bytes))) {}

Engine::~Engine() {
  close();
  if (home_.forked()) static_cast<void>(loop_.release());
}

RequestId Engine::submit(const Request& request, std::shared_ptr<Outbox> outbox) {
  home_.refuse_fork();
  require(outbox != nullptr, "a request needs an outbox");
  return loop_->submit(make_job(request, vocabulary_, session_len_), std::move(outbox));
}

void Engine::cancel(RequestId id) {
  if (!home_.forked()) loop_->cancel(id);
}

Stats Engine::stats() const {
  home_.refuse_fork();
  return loop_->stats();
}

void Engine::close() {
  if (!home_.forked()) loop_->close();
}

}  // namespace turbo
