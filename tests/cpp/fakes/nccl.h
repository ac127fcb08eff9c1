// A stand-in for libnccl.so.2 that works on host memory and goes wrong on request. Its only kernels are for sm_75.
#pragma once

#include <atomic>

namespace turbo::test {

struct FakeNccl {
  enum class Fault {
    none,
    join_fails,   // on every rank
    join_stalls,  // until the fault is lifted
    wrong_sum,    // on rank 1, in the last value of a large tensor
    lost_call,    // rank 1 skips its all-reduces
    call_fails,   // on rank 1
    background_error,
  };
  std::atomic<Fault> fault{Fault::none};
  std::atomic<const char*> last_error{""};
  std::atomic<int> version{23207};

  std::atomic<int> live{0}, aborted{0};
  std::atomic<bool> freed_in_use{false};
};

// The name under which the library exports its FakeNccl.
inline constexpr char kFakeNcclSymbol[] = "fake_nccl";

}  // namespace turbo::test
