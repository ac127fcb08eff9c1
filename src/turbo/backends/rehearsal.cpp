#include "turbo/backends/rehearsal.h"

#include <algorithm>
#include <cstring>
#include <deque>

#include "turbo/core/error.h"
#include "turbo/core/transfer.h"

namespace turbo {
namespace {

// Values repeat with this period. They are small whole numbers, so their sums are exact in float16 in any order.
constexpr int64_t kPeriod = 31;

using Bytes = std::vector<char>;

template <class Function>
Bytes tabulate(const Tensor& like, const Function& value_at) {
  Bytes bytes(like.bytes());
  float period[kPeriod];
  for (int64_t i = 0; i < kPeriod; ++i) period[i] = static_cast<float>(value_at(i));
  narrow(period, bytes.data(), like.dtype, std::min(kPeriod, like.size()));
  for (int64_t done = kPeriod * size_of(like.dtype); done < like.bytes(); done *= 2) {
    std::memcpy(&bytes[done], bytes.data(), std::min(done, like.bytes() - done));
  }
  return bytes;
}

// One rank's part.
class Rehearsal {
 public:
  Rehearsal(Group& group, int rank, Backend& backend)
      : group_(group),
        rank_(rank),
        stream_(backend.stream()),
        allocator_(backend.device(), Checks::off),
        communicator_(group, rank, allocator_) {}

  void run(DType dtype, int64_t size) {
    const int ranks = group_.size();
    const Buffer values = allocator_.allocate("a trial of the collectives", dtype, 1, size, stream_);
    const Buffer all = rank_ == 0 ? allocator_.allocate("a trial of gather", dtype, ranks, size, stream_) : Buffer();

    perform(*values, [&] { communicator_.all_reduce(*values, stream_); });
    expect("all_reduce gave a wrong sum", *values, tabulate(*values, [&](int64_t i) {
             int64_t sum = 0;
             for (int rank = 0; rank < ranks; ++rank) sum += input(rank, i);
             return sum;
           }));

    perform(*values, [&] { communicator_.gather(*values, *all, stream_); });
    for (int rank = 0; rank < all->rows; ++rank) {
      expect("gather gave a wrong value", all->slice_rows(rank, 1), inputs(rank, *values));
    }

    perform(*values, [&] { communicator_.broadcast(*values, stream_); });
    expect("broadcast gave a wrong value", *values, inputs(0, *values));
  }

 private:
  // They change from turn to turn, so that what an earlier collective left behind is never the right answer.
  int64_t input(int rank, int64_t index) const { return (index + turn_) % kPeriod + rank + 1; }
  Bytes inputs(int rank, const Tensor& like) const {
    return tabulate(like, [&](int64_t i) { return input(rank, i); });
  }

  void perform(const Tensor& values, const std::function<void()>& collective) {
    ++turn_;
    copy(allocator_, values, Tensor::host(inputs(rank_, values).data(), values.dtype, 1, values.size()), stream_);
    group_.barrier();
    collective();
    stream_.synchronize();
    group_.barrier();
  }

  void expect(const char* otherwise, const Tensor& result, const Bytes& expected) {
    Bytes found(expected.size());
    copy(allocator_, Tensor::host(found.data(), result.dtype, 1, result.size()), result, stream_);
    if (found == expected) return;
    const int64_t width = size_of(result.dtype);
    const int64_t index = (std::mismatch(found.begin(), found.end(), expected.begin()).first - found.begin()) / width;
    float wrong = 0, right = 0;
    widen(&found[index * width], result.dtype, &wrong, 1);
    widen(&expected[index * width], result.dtype, &right, 1);
    fail<DeviceError>("the first ", otherwise, " on rank ", rank_, ": expected ", right, " at index ", index, " of ",
                      result, ", found ", wrong);
  }

  Group& group_;
  int rank_;
  Stream& stream_;
  Allocator allocator_;
  Communicator communicator_;
  int64_t turn_ = 0;
};

}  // namespace

void rehearse(Group& group, const std::vector<Backend*>& backends, const std::vector<int64_t>& sizes,
              std::chrono::milliseconds deadline) {
  // Their memory is freed once all ranks are done: after an abort, a peer may still be writing to it.
  std::deque<Rehearsal> rehearsals;
  for (int rank = 0; rank < group.size(); ++rank) rehearsals.emplace_back(group, rank, *backends[rank]);
  const Group::Watch watch = group.watch("the first collective", deadline);
  group.on_each_rank([&](int rank) {
    rehearsals[rank].run(DType::f32, sizes.front());
    for (const int64_t size : sizes) rehearsals[rank].run(DType::f16, size);
  });
  group.check();
}

}  // namespace turbo
