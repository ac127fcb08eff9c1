// Collectives among the ranks of one process. A rank is a host thread with a back end of its own.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "turbo/ops/backend.h"

namespace turbo {

// One rank's share of a collective. The tensors are contiguous and not empty.
struct Collective {
  enum class Kind { all_reduce, gather, broadcast };
  Kind kind = Kind::all_reduce;
  Tensor values;
  Tensor gathered;  // rank 0's, in a gather
};

const char* name_of(Collective::Kind kind);

// What carries a group's collectives. It may trust its arguments.
class Transport {
 public:
  virtual ~Transport() = default;

  // "host" or "NCCL 2.27.3".
  virtual std::string name() const = 0;
  // Called by that rank's thread.
  virtual void launch(int rank, const Collective& collective, Stream& stream) = 0;
  // Throws if something has failed in the background.
  virtual void poll() {}
  // Releases every rank that waits for another, now or later. Called once, from any thread, and does not block.
  virtual void abort() noexcept = 0;
};

class Group;

// One rank's end of a group. Every rank makes the same calls in the same order, on contiguous tensors of the same type
// and size. They can be captured in graphs. A call that fails aborts the group.
class Communicator {
 public:
  Communicator(Group& group, int rank, Allocator& allocator) : group_(group), rank_(rank), allocator_(allocator) {}

  int rank() const { return rank_; }
  int size() const;

  // Sums float16 or float32 values in place. On the host it adds in float32 and in rank order, whatever the shape.
  void all_reduce(const Tensor& values, Stream& stream);
  // Rank 0 gets every rank's [rows, columns] `part` in `all`, [size * rows, columns], which is absent elsewhere.
  // Its own part may already lie in its place there.
  void gather(const Tensor& part, const Tensor& all, Stream& stream);
  // From rank 0.
  void broadcast(const Tensor& values, Stream& stream);

 private:
  void run(const Collective& collective, Access access, Stream& stream);

  Group& group_;
  int rank_;
  Allocator& allocator_;
};

// The ranks' communicators, and the watchdog that keeps one rank's failure from hanging the others.
// Destroy it after the graphs that hold its collectives and before the back ends, once it is idle or aborted.
// All its functions are thread-safe.
class Group {
 public:
  // While one lives, the watchdog counts down to its deadline.
  using Watch = std::shared_ptr<const void>;

  Group(const std::vector<Backend*>& backends, std::unique_ptr<Transport> transport);
  ~Group();

  int size() const;
  Communicator& at(int rank);
  std::string transport_name() const;

  // Releases every rank that is in a collective or the barrier, or that waits for a stream behind a collective.
  // It does not block, and only the first reason is kept.
  void abort(const std::string& reason) noexcept;
  // Throws DeviceError with the reason, once aborted. An aborted collective leaves garbage, and its stream runs on:
  // so call this after waiting for a stream, before trusting the results.
  void check() const;

  // Waits for every rank's thread. Ranks that share a card deadlock if one allocates, frees, copies plain host memory,
  // loads a kernel or synchronises the device while another waits in a collective: keep the two apart with this.
  void barrier();

  // Until the result is dropped, aborts the group with "<what> stalled ..." if no rank enters a collective for so long.
  [[nodiscard]] Watch watch(std::string what, std::chrono::milliseconds deadline);

  // ", and rank 1 is behind the others" if it has entered fewer collectives; empty if none has.
  std::string laggard() const;

  // Runs `work` on a new thread for each rank, bound to its device. The first to throw aborts the group, and its
  // exception is thrown here when all have ended.
  void on_each_rank(const std::function<void(int rank)>& work);

 private:
  friend class Communicator;
  void launch(int rank, const Collective& collective, Stream& stream);

  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace turbo
