#include "turbo/engine/engine.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "turbo/core/error.h"
#include "turbo/engine/watchdog.h"

namespace turbo {
namespace {

using std::chrono::steady_clock;

constexpr double kLongestTeardown = 60;  // seconds that `close` waits for the executor's destructor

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

class Engine::Loop : public std::enable_shared_from_this<Loop> {
 public:
  using Order = std::function<void(Scheduler&)>;

  Loop(std::unique_ptr<Executor> executor, const Plan& plan, const Vocabulary& vocabulary, Checks checks,
       std::function<int64_t()> free_host_bytes)
      : checks_(checks),
        step_timeout_(plan.step_timeout),
        scheduler_(plan, vocabulary),
        executor_(std::move(executor)),
        free_host_bytes_(std::move(free_host_bytes)),
        stats_(scheduler_.stats()) {}

  void start() {
    const SignalsBlocked blocked;
    watchdog_.emplace();
    thread_ = std::thread([self = shared_from_this()] { self->run(); });
  }

  RequestId submit(Job job, std::shared_ptr<Outbox> outbox, std::shared_ptr<Outbox> guide) {
    const std::lock_guard lock(mutex_);
    if (stats_.fault) turbo::fail<DeviceError>("the engine has stopped after a fault: ", *stats_.fault);
    require(!closing_, "the engine is closed");
    if (job.logits.values && free_host_bytes_) require_room_for(job.logits);
    const RequestId id = next_id_++;
    readers_.emplace(id, Reader{std::move(outbox), std::move(guide), job.logits.bytes()});
    owed_logit_bytes_ += job.logits.bytes();
    inbox_.arrivals.emplace(id, std::move(job));
    ++stats_.waiting;
    wake_.notify_one();
    return id;
  }

  // Has the loop's thread do something to a request that is still open.
  void order(RequestId id, Order action) {
    const std::lock_guard lock(mutex_);
    if (readers_.count(id) == 0) return;
    inbox_.orders.push_back(std::move(action));
    wake_.notify_one();
  }

  Stats stats() {
    const std::lock_guard lock(mutex_);
    return stats_;
  }

  void close() {
    const std::lock_guard alone(join_mutex_);
    if (!thread_.joinable()) return;
    std::unique_lock lock(mutex_);
    closing_ = true;
    wake_.notify_one();
    settled_.wait(lock, [this] { return done_ || hung_; });
    if (!done_) return thread_.detach();
    lock.unlock();
    thread_.join();
  }

 private:
  struct Inbox {
    std::map<RequestId, Job> arrivals;
    std::vector<Order> orders;
  };

  struct Reader {
    std::shared_ptr<Outbox> outbox;
    std::shared_ptr<Outbox> guide;  // or null
    int64_t logit_bytes = 0;
    int cached_tokens = 0;  // as last reported
    steady_clock::time_point submitted = steady_clock::now();
    std::optional<steady_clock::time_point> admitted{};

    void post(Update update) {
      cached_tokens = update.cached_tokens;
      if (admitted) update.queued_seconds = std::chrono::duration<double>(*admitted - submitted).count();
      if (guide) {
        Update brief;
        brief.request = update.request;
        brief.tokens = update.tokens;
        brief.drafts = std::move(update.drafts);
        brief.finish_reason = update.finish_reason;
        guide->post(std::move(brief));
      }
      outbox->post(std::move(update));
    }
  };

  // The system grants more than it has, and would kill the process as the logits arrive. Until they do, it counts
  // their memory as free, so what earlier requests are still owed is taken off.
  void require_room_for(const Logits& logits) const {
    const int64_t owed = owed_logit_bytes_, free = free_host_bytes_();
    require<OutOfMemoryError>(logits.bytes() + owed <= free, "the logits of ", logits.tokens, " tokens need ",
                              format_bytes(logits.bytes()), " of host memory, and ", format_bytes(free), " is free",
                              owed > 0 ? ", of which earlier requests need " + format_bytes(owed) : "");
  }

  // The forward loop. It launches steps for as long as the scheduler has them, and only then waits for the oldest.
  void serve() {
    for (bool busy = false; receive(busy);) {
      const std::optional<Step> step = scheduler_.schedule();
      deliver();
      busy = scheduler_.steps_in_flight() > 0;
      if (step) {
        watched([&] { executor_->launch(*step); });
      } else if (busy) {
        finish_step();
      }
      if (checks_ != Checks::off && scheduler_.idle()) scheduler_.audit();
    }
    while (scheduler_.steps_in_flight() > 0) finish_step();
  }

  void finish_step() {
    StepResult result;
    watched([&] { result = executor_->finish(); });
    scheduler_.commit(std::move(result));
    deliver();
  }

  // Passes the inbox to the scheduler. Unless that is busy, it sleeps until there is news. False means "close".
  bool receive(bool busy) {
    std::unique_lock lock(mutex_);
    wake_.wait(lock, [&] { return busy || closing_ || !inbox_.arrivals.empty() || !inbox_.orders.empty(); });
    if (closing_) return false;
    Inbox inbox = std::exchange(inbox_, {});
    lock.unlock();
    for (auto& [id, job] : inbox.arrivals) scheduler_.add(id, std::move(job));
    for (const Order& action : inbox.orders) action(scheduler_);
    return true;
  }

  // Under one lock, so that whoever sees an update then gets stats that include it.
  void deliver() {
    const std::lock_guard lock(mutex_);
    stats_ = scheduler_.stats();
    stats_.waiting += static_cast<int>(inbox_.arrivals.size());
    for (const RequestId id : scheduler_.take_admitted()) {
      if (Reader& reader = readers_.at(id); !reader.admitted) reader.admitted = steady_clock::now();
    }
    for (Update& update : scheduler_.take_updates()) {
      const RequestId id = update.request;
      const bool last = update.finish_reason.has_value();
      readers_.at(id).post(std::move(update));
      if (last) owed_logit_bytes_ -= readers_.extract(id).mapped().logit_bytes;
    }
  }

  // If the call hangs, the watchdog's thread ends the requests.
  void watched(const std::function<void()>& call) {
    const bool in_time = watchdog_->watch(step_timeout_, call, [this] {
      end_requests(concat("a step did not finish within step_timeout (", step_timeout_, " s)", executor_->abandon()));
      settle(hung_);
    });
    require<DeviceError>(in_time, "a step came back too late");
  }

  void run() {
    pthread_setname_np(pthread_self(), "turbo loop");
    try {
      try {
        serve();
        end_requests(std::nullopt);
      } catch (const std::exception& error) {
        end_requests(error.what());
      } catch (...) {
        end_requests("an exception of unknown type");
      }
    } catch (const std::bad_alloc&) {
      // The host has no memory even for a message. The process is still the caller's to end.
    }
    // The readers have been told first, because a device that has faulted may block here.
    watchdog_->watch(
        std::min(step_timeout_, kLongestTeardown), [this] { executor_.reset(); }, [this] { settle(hung_); });
    watchdog_.reset();
    settle(done_);
  }

  // Only the first fault is kept. It asks nothing of the scheduler, which may be what threw.
  void end_requests(std::optional<std::string> fault) {
    const std::lock_guard lock(mutex_);
    closing_ = true;
    if (!stats_.fault) stats_.fault = std::move(fault);
    inbox_ = {};
    stats_.running = stats_.waiting = stats_.pages_in_use = stats_.pages_cached = 0;
    for (auto& [id, reader] : std::exchange(readers_, {})) {
      Update update;
      update.request = id;
      update.cached_tokens = reader.cached_tokens;
      update.finish_reason = stats_.fault ? FinishReason::error : FinishReason::abort;
      update.error = stats_.fault.value_or("");
      update.fault = stats_.fault.has_value();
      reader.post(std::move(update));
    }
  }

  void settle(bool& outcome) {
    const std::lock_guard lock(mutex_);
    outcome = true;
    settled_.notify_one();
  }

  // These belong to the loop's thread.
  Checks checks_;
  double step_timeout_;
  Scheduler scheduler_;  // it owns the host memory that steps write logits to, so it outlives the executor
  std::unique_ptr<Executor> executor_;
  std::optional<Watchdog> watchdog_;

  std::mutex mutex_;  // guards this group, and is never held during a step
  std::function<int64_t()> free_host_bytes_;
  std::condition_variable wake_, settled_;
  Inbox inbox_;
  std::map<RequestId, Reader> readers_;  // of the requests that have not ended
  int64_t owed_logit_bytes_ = 0;         // to those
  RequestId next_id_ = 0;
  Stats stats_;
  bool closing_ = false;
  bool done_ = false, hung_ = false;  // the loop's thread

  std::mutex join_mutex_;
  std::thread thread_;
};

Engine::Engine(std::unique_ptr<Executor> executor, const Plan& plan, const Vocabulary& vocabulary, Checks checks,
               std::function<int64_t()> free_host_bytes)
    : vocabulary_(vocabulary),
      session_len_(plan.session_len),
      images_(plan.images),
      loop_(std::make_shared<Loop>(std::move(executor), plan, vocabulary, checks, std::move(free_host_bytes))) {
  loop_->start();
}

Engine::~Engine() {
  close();
  if (home_.forked()) static_cast<void>(new std::shared_ptr<Loop>(std::move(loop_)));
}

RequestId Engine::submit(const Request& request, std::shared_ptr<Outbox> outbox, std::shared_ptr<Outbox> guide) {
  home_.refuse_fork();
  require(outbox != nullptr && outbox != guide, "a request needs an outbox, which is not its guide's");
  require<RequestError>(!(guide && request.logits), "a request for logits samples nothing, and cannot be guided");
  Job job = make_job(request, vocabulary_, session_len_, images_);
  job.guided = guide != nullptr;
  return loop_->submit(std::move(job), std::move(outbox), std::move(guide));
}

void Engine::cancel(RequestId id) {
  if (!home_.forked()) loop_->order(id, [id](Scheduler& scheduler) { scheduler.cancel(id); });
}

void Engine::fail(RequestId id, std::string error) {
  if (home_.forked()) return;
  loop_->order(id, [id, error = std::move(error)](Scheduler& scheduler) { scheduler.fail(id, error); });
}

void Engine::allow(RequestId id, const uint32_t* words, int64_t count, int64_t rows) {
  if (home_.forked()) return;
  require<RequestError>(rows >= 1 && rows <= 1 + kMaxDrafts, "mask: expected 1 to ", 1 + kMaxDrafts, " rows, found ",
                        rows);
  std::vector<TokenMask> masks;
  for (int64_t row = 0; row < rows; ++row) masks.push_back(make_mask(words + row * count, count, vocabulary_));
  loop_->order(id,
               [id, masks = std::move(masks)](Scheduler& scheduler) mutable { scheduler.allow(id, std::move(masks)); });
}

Stats Engine::stats() const {
  home_.refuse_fork();
  return loop_->stats();
}

void Engine::close() {
  if (!home_.forked()) loop_->close();
}

}  // namespace turbo
