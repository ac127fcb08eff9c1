#include "turbo/ops/host_transport.h"

#include <algorithm>
#include <cstring>

#include "turbo/core/error.h"
#include "turbo/ops/barrier.h"

namespace turbo {
namespace {

constexpr int64_t kBlock = 512;  // values summed at a time

bool match(const Collective& a, const Collective& b) {
  return a.kind == b.kind && a.values.dtype == b.values.dtype && a.values.size() == b.values.size();
}

class HostTransport final : public Transport {
 public:
  explicit HostTransport(int ranks) : calls_(ranks), arrival_(ranks), departure_(ranks) {}

  std::string name() const override { return "host"; }

  void launch(int rank, const Collective& collective, Stream&) override {
    calls_[rank] = collective;
    require<DeviceError>(arrival_.wait(), "the collectives were aborted");
    const auto odd =
        std::find_if(calls_.begin(), calls_.end(), [&](const auto& call) { return !match(call, calls_[0]); });
    if (odd == calls_.end()) {
      do_share(rank);
      // An abort does not cut this short: a rank that left early could free what the others still read.
      departure_.wait();
      return;
    }
    const Collective first = calls_[0], other = *odd;
    departure_.wait();
    fail("rank 0's ", name_of(first.kind), " of ", first.values, " meets rank ", odd - calls_.begin(), "'s ",
         name_of(other.kind), " of ", other.values);
  }

  void abort() noexcept override { arrival_.cancel(); }

 private:
  void do_share(int rank) const {
    const Tensor& own = calls_[rank].values;
    switch (calls_[rank].kind) {
      case Collective::Kind::all_reduce: return sum_share(rank);
      case Collective::Kind::gather: return copy(calls_[0].gathered.as<char>() + rank * own.bytes(), own);
      case Collective::Kind::broadcast: return copy(own.data, calls_[0].values);
    }
  }

  static void copy(void* target, const Tensor& source) {
    if (target != source.data) std::memcpy(target, source.data, source.bytes());
  }

  // Each rank sums a run of whole blocks, and writes it to all.
  void sum_share(int rank) const {
    const DType dtype = calls_[0].values.dtype;
    const int64_t size = calls_[0].values.size(), ranks = static_cast<int64_t>(calls_.size());
    const int64_t share = round_up(ceil_div(size, ranks), kBlock), end = std::min(size, (rank + 1) * share);
    for (int64_t first = rank * share; first < end; first += kBlock) {
      const int64_t count = std::min(kBlock, end - first);
      const auto block = [&](int64_t of) { return calls_[of].values.as<char>() + first * size_of(dtype); };
      float sum[kBlock], term[kBlock];
      widen(block(0), dtype, sum, count);
      for (int64_t other = 1; other < ranks; ++other) {
        widen(block(other), dtype, term, count);
        for (int64_t i = 0; i < count; ++i) sum[i] += term[i];
      }
      narrow(sum, block(0), dtype, count);
      for (int64_t other = 1; other < ranks; ++other) std::memcpy(block(other), block(0), count * size_of(dtype));
    }
  }

  std::vector<Collective> calls_;  // each rank writes its own before arriving, and reads all before departing
  Barrier arrival_, departure_;
};

}  // namespace

std::unique_ptr<Transport> make_host_transport(int ranks) { return std::make_unique<HostTransport>(ranks); }

}  // namespace turbo
