#include "turbo/backends/nccl/join.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include "turbo/core/error.h"
#include "turbo/ops/barrier.h"

namespace turbo::nccl {
namespace {

// After one rank has failed, the others either fail soon or wait for it for ever.
constexpr std::chrono::seconds kGrace{2};

// Shared with the threads, which may outlive `join`.
struct Joining {
  Joining(Library nccl, int ranks) : library(std::move(nccl)), comms(ranks), bound(ranks + 1) {}

  // A process's communicators point at one another, so a set with one missing cannot be freed.
  ~Joining() {
    if (std::count(comms.begin(), comms.end(), nullptr) > 0) return;
    for (const Comm comm : comms) library.CommAbort(comm);
  }

  void enter(int rank, Device& device) {
    attempt([&] { device.bind_thread(); });
    if (bound.wait() && !failed()) {
      attempt([&] {
        Comm comm = nullptr;
        library.check(library.CommInitRank(&comm, static_cast<int>(comms.size()), id, rank), "ncclCommInitRank");
        comms[rank] = comm;
      });
    }
    const std::lock_guard lock(mutex);
    ++ended;
    changed.notify_all();
  }

  void attempt(const std::function<void()>& action) {
    try {
      action();
    } catch (const std::exception&) {
      const std::lock_guard lock(mutex);
      if (!failure) failure = std::current_exception();
    }
  }

  bool failed() {
    const std::lock_guard lock(mutex);
    return failure != nullptr;
  }

  const Library library;
  UniqueId id{};
  std::vector<Comm> comms;
  Barrier bound;  // the threads have done with the devices
  std::mutex mutex;
  std::condition_variable changed;
  size_t ended = 0;
  std::exception_ptr failure;
};

}  // namespace

std::vector<Comm> join(const Library& library, const std::vector<Backend*>& backends,
                       std::chrono::milliseconds deadline) {
  const int ranks = static_cast<int>(backends.size());
  const auto joining = std::make_shared<Joining>(library, ranks);
  library.check(library.GetUniqueId(&joining->id), "ncclGetUniqueId");

  std::vector<std::thread> threads;
  try {
    for (int rank = 0; rank < ranks; ++rank) {
      threads.emplace_back(&Joining::enter, joining, rank, std::ref(backends[rank]->device()));
    }
  } catch (const std::exception&) {
    joining->bound.cancel();
    for (std::thread& thread : threads) thread.join();
    throw;
  }
  joining->bound.wait();

  std::unique_lock lock(joining->mutex);
  const auto all_ended = [&] { return joining->ended == backends.size(); };
  joining->changed.wait_for(lock, deadline, [&] { return all_ended() || joining->failure; });
  if (joining->failure) joining->changed.wait_for(lock, kGrace, all_ended);
  for (std::thread& thread : threads) all_ended() ? thread.join() : thread.detach();
  if (joining->failure) std::rethrow_exception(std::exchange(joining->failure, nullptr));
  require<DeviceError>(all_ended(), library.name(), " stalled while it joined the cards: it did not finish in ",
                       deadline.count() / 1000.0, " s");
  return std::exchange(joining->comms, {});
}

}  // namespace turbo::nccl
