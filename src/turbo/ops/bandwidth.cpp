#include "turbo/ops/bandwidth.h"

#include <algorithm>
#include <chrono>

#include "turbo/core/transfer.h"

namespace turbo {

double read_bandwidth(Backend& backend) {
  backend.device().bind_thread();
  Stream& stream = backend.stream();
  const int64_t bytes = std::min(kGiB, backend.free_bytes() / 2) / kMiB * kMiB;
  const Buffer buffer = backend.allocator().allocate("bandwidth probe", DType::u8, 1, bytes, stream);
  fill(backend.allocator(), *buffer, 1, stream);  // an untouched page of host memory is not read from memory at all
  double best = 0;
  for (int pass = 0; pass < 5; ++pass) {
    stream.synchronize();
    const auto began = std::chrono::steady_clock::now();
    backend.read_through(*buffer);
    stream.synchronize();
    const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - began;
    best = std::max(best, static_cast<double>(bytes) / spent.count());
  }
  return best;
}

}  // namespace turbo
