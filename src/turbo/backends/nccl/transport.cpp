#include "turbo/backends/nccl/transport.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "turbo/core/error.h"

namespace turbo::nccl {
namespace {

// How long an abort waits for a rank's thread to return from NCCL, by itself and then once it has been told to.
constexpr std::chrono::milliseconds kReturnTime{200}, kReleaseTime{2000};
// A card that has fallen off its bus can hold NCCL for ever.
constexpr std::chrono::seconds kCloseTime{30};

// Shared with the thread that closes them, which may outlive the transport.
class Communicators {
 public:
  Communicators(Library library, const std::vector<Comm>& comms)
      : library_(std::move(library)), comms_(comms), in_use_(comms.size()) {}

  const Library& library() const { return library_; }
  int size() const { return static_cast<int>(comms_.size()); }

  // Runs `call` with the rank's communicator, which is not freed meanwhile.
  template <class Call>
  Result use(int rank, const Call& call) {
    std::unique_lock lock(mutex_);
    require<DeviceError>(phase_ == Phase::open, "the collectives were aborted");
    in_use_[rank] = true;
    lock.unlock();
    const Result result = call(comms_[rank]);
    lock.lock();
    in_use_[rank] = false;
    if (phase_ != Phase::open) changed_.notify_all();
    return result;
  }

  void poll() {
    const std::lock_guard lock(mutex_);
    if (phase_ != Phase::open) return;
    for (const Comm comm : comms_) {
      Result state = Result::success;
      library_.check(library_.CommGetAsyncError(comm, &state), "ncclCommGetAsyncError");
      library_.check(state, "a collective");
    }
  }

  void abort() { leave_open(Phase::aborting); }

  // Whether they were closed in time.
  bool close() {
    leave_open(Phase::destroying);
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, kCloseTime, [&] { return phase_ == Phase::closed; });
  }

  // NCCL frees a process's communicators in the call that closes the last of them, and that call blocks while a graph
  // holds a collective. A rank may itself be stuck inside NCCL, behind a full launch queue, until its own is aborted.
  // So each is closed on a thread of its own, and those in use go first.
  void run_closer() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return phase_ != Phase::open; });
    const auto close_one = phase_ == Phase::aborting ? library_.CommAbort : library_.CommDestroy;
    const auto none_in_use = [&] { return std::count(in_use_.begin(), in_use_.end(), true) == 0; };
    std::vector<std::thread> threads;
    const auto start = [&](int rank) {
      try {
        threads.emplace_back(close_one, comms_[rank]);
      } catch (const std::system_error&) {
        lock.unlock();
        close_one(comms_[rank]);
        lock.lock();
      }
    };

    changed_.wait_for(lock, kReturnTime, none_in_use);
    const std::vector<bool> stuck = in_use_;
    for (int rank = 0; rank < size(); ++rank) {
      if (stuck[rank]) start(rank);
    }
    changed_.wait_for(lock, kReleaseTime, none_in_use);
    for (int rank = 0; rank < size(); ++rank) {
      if (!stuck[rank]) start(rank);
    }

    lock.unlock();
    for (std::thread& thread : threads) thread.join();
    lock.lock();
    phase_ = Phase::closed;
    changed_.notify_all();
  }

 private:
  enum class Phase { open, aborting, destroying, closed };

  void leave_open(Phase next) {
    const std::lock_guard lock(mutex_);
    if (phase_ == Phase::open) phase_ = next;
    changed_.notify_all();
  }

  const Library library_;
  const std::vector<Comm> comms_;
  std::mutex mutex_;
  std::condition_variable changed_;
  Phase phase_ = Phase::open;
  std::vector<bool> in_use_;
};

class NcclTransport final : public Transport {
 public:
  NcclTransport(const Library& library, const std::vector<Comm>& comms)
      : comms_(std::make_shared<Communicators>(library, comms)), closer_(&Communicators::run_closer, comms_) {}
  ~NcclTransport() override { comms_->close() ? closer_.join() : closer_.detach(); }

  std::string name() const override { return comms_->library().name(); }

  void launch(int rank, const Collective& collective, Stream& stream) override {
    const Tensor &values = collective.values, &all = collective.gathered;
    if (all && all.data != values.data) stream.device().copy(all.data, values.data, values.bytes(), stream.handle());
    const Result result = comms_->use(rank, [&](Comm comm) { return enqueue(collective, comm, stream.handle()); });
    comms_->library().check(result, name_of(collective.kind));
  }

  void poll() override { comms_->poll(); }
  void abort() noexcept override { comms_->abort(); }

 private:
  Result enqueue(const Collective& collective, Comm comm, Device::Handle stream) const {
    const Library& nccl = comms_->library();
    const Tensor& values = collective.values;
    if (collective.kind == Collective::Kind::all_reduce) {
      const Type type = values.dtype == DType::f16 ? Type::float16 : Type::float32;
      return nccl.AllReduce(values.data, values.data, values.size(), type, Reduction::sum, comm, stream);
    }
    if (collective.kind == Collective::Kind::broadcast) {
      return nccl.Broadcast(values.data, values.data, values.bytes(), Type::uint8, 0, comm, stream);
    }
    if (!collective.gathered) return nccl.Send(values.data, values.bytes(), Type::uint8, 0, comm, stream);

    Result result = nccl.GroupStart();
    for (int peer = 1; peer < comms_->size() && result == Result::success; ++peer) {
      char* place = collective.gathered.as<char>() + peer * values.bytes();
      result = nccl.Recv(place, values.bytes(), Type::uint8, peer, comm, stream);
    }
    const Result ended = nccl.GroupEnd();
    return result == Result::success ? ended : result;
  }

  const std::shared_ptr<Communicators> comms_;
  std::thread closer_;
};

}  // namespace

std::unique_ptr<Transport> make_transport(const Library& library, const std::vector<Comm>& comms) {
  return std::make_unique<NcclTransport>(library, comms);
}

}  // namespace turbo::nccl
