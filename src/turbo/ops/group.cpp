#include <algorithm>
#include <atomic>
#include <numeric>
#include <thread>
#include <utility>

#include "turbo/core/error.h"
#include "turbo/ops/barrier.h"
#include "turbo/ops/communicator.h"

namespace turbo {
namespace {

// The watchdog counts its own rounds and reads no clock, so a process that was suspended has not stalled.
constexpr std::chrono::milliseconds kRound{50};

struct Countdown {
  std::string what;
  std::chrono::milliseconds deadline;
  std::chrono::milliseconds waited{0};
};

}  // namespace

struct Group::State {
  State(const std::vector<Backend*>& ranks, std::unique_ptr<Transport> carrier)
      : backends(ranks), transport(std::move(carrier)), barrier(static_cast<int>(ranks.size())), calls(ranks.size()) {}

  void abort(const std::string& why) {
    const std::lock_guard lock(abort_mutex);
    if (aborted) return;
    reason = why;
    aborted = true;
    barrier.cancel();
    transport->abort();
  }

  void run_watchdog() {
    try {
      std::unique_lock lock(watch_mutex);
      while (!closed.wait_for(lock, kRound, [&] { return closing; }) && !aborted) {
        count_down();
        lock.unlock();
        transport->poll();
        lock.lock();
      }
    } catch (const std::exception& error) {
      abort(error.what());
    }
  }

  // Ranks that still enter collectives have not stalled, and on a CPU a large step may take any time.
  void count_down() {
    const uint64_t entered = std::accumulate(calls.begin(), calls.end(), uint64_t{0});
    const bool moving = entered != std::exchange(calls_seen, entered);
    forget_dropped_watches();
    for (const auto& watch : watches) {
      const auto countdown = watch.lock();
      if (!countdown) continue;
      if (moving) countdown->waited = {};
      if (countdown->waited >= countdown->deadline) {
        fail<DeviceError>(countdown->what, " stalled: it did not finish in ", countdown->deadline.count() / 1000.0,
                          " s", laggard());
      }
      countdown->waited += kRound;
    }
  }

  void forget_dropped_watches() {
    watches.erase(std::remove_if(watches.begin(), watches.end(), [](const auto& watch) { return watch.expired(); }),
                  watches.end());
  }

  std::string laggard() const {
    const std::vector<uint64_t> counts(calls.begin(), calls.end());
    const auto [fewest, most] = std::minmax_element(counts.begin(), counts.end());
    return *fewest == *most ? "" : concat(", and rank ", fewest - counts.begin(), " is behind the others");
  }

  const std::vector<Backend*> backends;
  const std::unique_ptr<Transport> transport;
  std::vector<Communicator> communicators;
  Barrier barrier;
  std::vector<std::atomic<uint64_t>> calls;  // the collectives that each rank has entered

  std::mutex abort_mutex;
  std::string reason;  // constant once `aborted` is set
  std::atomic<bool> aborted{false};

  std::mutex watch_mutex;
  std::vector<std::weak_ptr<Countdown>> watches;
  uint64_t calls_seen = 0;  // by the watchdog, in its last round
  bool closing = false;
  std::condition_variable closed;
  std::thread watchdog;
};

Group::Group(const std::vector<Backend*>& backends, std::unique_ptr<Transport> transport)
    : state_(std::make_unique<State>(backends, std::move(transport))) {
  for (int rank = 0; rank < size(); ++rank) {
    state_->communicators.emplace_back(*this, rank, backends[rank]->allocator());
  }
  state_->watchdog = std::thread(&State::run_watchdog, state_.get());
}

Group::~Group() {
  {
    const std::lock_guard lock(state_->watch_mutex);
    state_->closing = true;
  }
  state_->closed.notify_all();
  state_->watchdog.join();
}

int Group::size() const { return static_cast<int>(state_->backends.size()); }

Communicator& Group::at(int rank) {
  require(rank >= 0 && rank < size(), "there is no rank ", rank, " in a group of ", size());
  return state_->communicators[rank];
}

std::string Group::transport_name() const { return state_->transport->name(); }

void Group::abort(const std::string& reason) noexcept { state_->abort(reason); }

void Group::check() const {
  if (state_->aborted) throw DeviceError(state_->reason);
}

void Group::barrier() {
  state_->barrier.wait();
  check();
}

Group::Watch Group::watch(std::string what, std::chrono::milliseconds deadline) {
  const auto countdown = std::make_shared<Countdown>(Countdown{std::move(what), deadline});
  const std::lock_guard lock(state_->watch_mutex);
  state_->forget_dropped_watches();
  state_->watches.push_back(countdown);
  return countdown;
}

std::string Group::laggard() const { return state_->laggard(); }

void Group::on_each_rank(const std::function<void(int)>& work) {
  std::mutex mutex;
  std::exception_ptr first;
  const auto attempt = [&](int rank, const auto& action) {
    try {
      action();
    } catch (const std::exception& error) {
      const std::lock_guard lock(mutex);
      if (!first) first = std::current_exception();
      abort(concat("rank ", rank, ": ", error.what()));
    }
  };
  const auto run_rank = [&](int rank) {
    attempt(rank, [&] {
      state_->backends[rank]->device().bind_thread();
      work(rank);
    });
  };
  std::vector<std::thread> threads;
  for (int rank = 0; rank < size(); ++rank) attempt(rank, [&] { threads.emplace_back(run_rank, rank); });
  for (std::thread& thread : threads) thread.join();
  if (first) std::rethrow_exception(first);
}

void Group::launch(int rank, const Collective& collective, Stream& stream) {
  ++state_->calls[rank];
  state_->transport->launch(rank, collective, stream);
}

}  // namespace turbo
