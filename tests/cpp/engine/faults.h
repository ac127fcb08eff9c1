// Real devices and collectives behind decorators that fail on cue, and that count what is held from them.
#pragma once

#include <atomic>

#include "engine/devices.h"

namespace turbo::test {

enum class Site {
  allocation,  // of memory, a stream, an event or a graph
  op,          // or a graph's launch
  collective,
  wait,   // for a step, as when a kernel has faulted
  stall,  // a collective that the rank never joins
};

class Faults {
 public:
  static constexpr char kMessage[] = "a planted fault";

  // The rank passes that site `passes` times, and then fails there once. No rank may be running meanwhile.
  void plant(Site site, int rank, int passes) { site_ = site, rank_ = rank, passes_ = passes; }
  bool struck() const { return passes_ < 0; }
  bool strikes(Site site, int rank) { return site == site_ && rank == rank_ && passes_-- == 0; }

  std::atomic<int> held{0};

 private:
  Site site_ = Site::op;
  int rank_ = -1;
  std::atomic<int> passes_{0};
};

// `faults` must outlive them.
Devices open_faulty_devices(const Ranks& ranks, Checks checks, Faults& faults);

}  // namespace turbo::test
