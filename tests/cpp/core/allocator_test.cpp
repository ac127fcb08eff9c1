#include "turbo/core/allocator.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "support/throws.h"
#include "turbo/core/graph.h"
#include "turbo/core/host_device.h"
#include "turbo/core/transfer.h"

namespace turbo::test {
namespace {

// The checks follow clocks, not the hardware, so the host stands in for a card. Its graphs only count their launches.
struct CountingDevice : HostDevice {
  void* allocate(Memory memory, int64_t bytes) override {
    ++allocations;
    return HostDevice::allocate(memory, bytes);
  }
  Handle capture_graph(Handle, const std::function<void()>& enqueue) override {
    enqueue();
    return nullptr;
  }
  void launch_graph(Handle, Handle) override { ++launches; }

  int allocations = 0;
  int launches = 0;
};

template <Checks kChecks>
class AllocatorTest : public testing::Test {
 protected:
  Buffer bytes(const char* name, int64_t count, Stream& stream, Memory memory = Memory::device) {
    return allocator.allocate(name, DType::u8, 1, count, stream, memory);
  }
  void read(const Tensor& tensor, Stream& stream) { allocator.use("Op", {{"x", tensor, Access::read}}, stream); }
  void write(const Tensor& tensor, Stream& stream) { allocator.use("Op", {{"x", tensor, Access::write}}, stream); }
  void order(Stream& first, Stream& second) {
    first.record(event);
    second.wait(event);
  }

  CountingDevice device;
  Allocator allocator{device, kChecks};
  Stream compute{device, "compute"}, upload{device, "upload"};
  Event event{device};
};

using CheckedAllocator = AllocatorTest<Checks::on>;
using PlainAllocator = AllocatorTest<Checks::off>;
using SeparateAllocator = AllocatorTest<Checks::separate>;

TEST_F(CheckedAllocator, CatchesUseAfterFreeEvenWhenTheMemoryHasANewOwner) {
  const Tensor stale = *bytes("hidden", 100, compute);
  const Buffer heir = bytes("heir", 100, compute);
  ASSERT_EQ(heir->data, stale.data);
  EXPECT_TRUE(throws([&] { read(stale, compute); }, "Op: x uses buffer 'hidden', which was freed on stream 'compute'"));
  read(*heir, compute);
}

TEST_F(CheckedAllocator, AMovedBufferStaysLiveAndFreesTheOneItReplaces) {
  Buffer first = bytes("first", 8, compute), second = bytes("second", 8, compute);
  const Tensor kept = *first, replaced = *second;
  second = std::move(first);
  read(kept, compute);
  EXPECT_TRUE(throws([&] { read(replaced, compute); }, "'second', which was freed"));
}

TEST_F(CheckedAllocator, CatchesAViewThatLeavesItsBuffer) {
  const Buffer buffer = allocator.allocate("table", DType::f32, 4, 5, compute);
  Tensor view = *buffer;
  view.stride = 6;
  EXPECT_TRUE(throws([&] { read(view, compute); }, "x spans bytes 0 to 92 of buffer 'table', which has 80"));
  view = buffer->first_rows(1);
  view.data = view.as<float>() - 1;
  EXPECT_TRUE(throws([&] { read(view, compute); }, "spans bytes -4 to 16"));
}

TEST_F(CheckedAllocator, CatchesWhatBelongsToAnotherDevice) {
  HostDevice other_device;
  Allocator other(other_device, Checks::on);
  Stream other_stream(other_device, "elsewhere");
  const Buffer own = bytes("own", 8, compute), foreign = other.allocate("foreign", DType::u8, 1, 8, other_stream);
  EXPECT_TRUE(throws([&] { read(*foreign, compute); }, "Op: x is on another device"));
  EXPECT_TRUE(throws([&] { read(*own, other_stream); }, "stream 'elsewhere' is on another device"));
  EXPECT_TRUE(throws([&] { bytes("stray", 8, other_stream); }, "stream 'elsewhere' is on another device"));
  EXPECT_TRUE(throws([&] { other_stream.wait(event); }, "another device's event"));
  EXPECT_TRUE(throws([&] { read(Tensor::host("text", DType::u8, 1, 4), compute); }, "plain host memory"));
}

TEST_F(CheckedAllocator, CatchesUnorderedUseAndNamesTheBufferAndBothStreams) {
  const Buffer buffer = bytes("tables", 8, compute);
  write(*buffer, upload);
  EXPECT_TRUE(throws([&] { read(*buffer, compute); },
                     "Op: buffer 'tables' is used on stream 'compute' with no event after its use on stream 'upload'"));
  order(upload, compute);
  read(*buffer, compute);
}

TEST_F(CheckedAllocator, ReadsMayOverlapButAWriteMustFollowThem) {
  const Buffer buffer = bytes("weights", 8, compute);
  read(*buffer, compute);
  read(*buffer, upload);
  EXPECT_TRUE(throws([&] { write(*buffer, compute); }, "after its use on stream 'upload'"));
  upload.synchronize();
  write(*buffer, compute);
}

TEST_F(CheckedAllocator, AnEventCoversOnlyWhatCameBeforeItWasRecorded) {
  const Buffer buffer = bytes("tables", 8, upload);
  upload.record(event);
  write(*buffer, upload);
  compute.wait(event);
  event.synchronize();
  EXPECT_TRUE(throws([&] { read(*buffer, compute); }, "no event after"));
}

TEST_F(CheckedAllocator, OrderPassesThroughAThirdStream) {
  Stream middle(device, "middle");
  const Buffer buffer = bytes("tables", 8, compute);
  write(*buffer, upload);
  order(upload, middle);
  order(middle, compute);
  EXPECT_NO_THROW(write(*buffer, compute));
}

TEST_F(CheckedAllocator, AnUnorderedFreeIsReportedOnceByTheNextCheck) {
  const Buffer other = bytes("other", 8, compute);
  const std::string message = "'early' was freed on stream 'compute' with no event after its use on stream 'upload'";
  read(*bytes("early", 8, compute), upload);
  EXPECT_TRUE(throws([&] { read(*other, compute); }, message));
  read(*other, compute);
  read(*bytes("early", 8, compute), upload);
  EXPECT_TRUE(throws([&] { allocator.verify_guards(compute); }, message));
}

TEST_F(CheckedAllocator, TheHostMustWaitForPinnedStagingThatIsInFlight) {
  const Buffer staging = bytes("staging", 8, compute, Memory::pinned), tables = bytes("tables", 8, compute);
  const auto host = [&](const Buffer& buffer, Access access) { allocator.use_on_host("Step", {"x", *buffer, access}); };
  host(staging, Access::write);
  copy(allocator, *tables, *staging, compute);
  compute.record(event);
  host(staging, Access::read);
  EXPECT_TRUE(throws([&] { host(staging, Access::write); },
                     "'staging' is used on the host, which has not waited for its use on stream 'compute'"));
  event.synchronize();
  host(staging, Access::write);
  copy(allocator, *staging, *tables, compute);
  EXPECT_TRUE(throws([&] { host(staging, Access::read); }, "has not waited"));
  EXPECT_TRUE(throws([&] { host(tables, Access::read); }, "'tables' is not pinned"));
}

TEST_F(CheckedAllocator, FreedMemoryIsFilledWithNan) {
  Buffer buffer = allocator.allocate("hidden", DType::f32, 1, 100, compute);
  fill(allocator, *buffer, 0, compute);
  const float* values = buffer->as<float>();
  buffer = {};
  EXPECT_TRUE(std::all_of(values, values + 100, [](float value) { return std::isnan(value); }));
}

TEST_F(CheckedAllocator, GuardsCatchOneByteOnEitherSide) {
  for (const int size : {100, 256}) {
    for (const int offset : {-1, size, size + 255}) {
      const Buffer buffer = bytes("out", size, compute);
      fill(allocator, *buffer, 0, compute);
      allocator.verify_guards(compute);
      buffer->as<char>()[offset] = 0;
      EXPECT_TRUE(throws([&] { allocator.verify_guards(compute); },
                         concat("buffer 'out' has ", size, " bytes, and was overrun at byte ", offset)));
    }
  }
}

TEST_F(CheckedAllocator, GuardsAreStillVerifiedOnceItIsSealed) {
  const Buffer buffer = bytes("out", 8, compute);
  allocator.seal();
  write(*buffer, compute);
  buffer->as<char>()[8] = 0;
  EXPECT_TRUE(throws([&] { allocator.verify_guards(upload); }, "overrun at byte 8"));
}

TEST_F(CheckedAllocator, AGraphIsCheckedAtCaptureAndAtEveryReplay) {
  Buffer buffer = bytes("logits", 8, compute);
  const Tensor stale = *bytes("stale", 8, compute);
  EXPECT_TRUE(throws([&] { Graph(allocator, compute, [&] { read(stale, compute); }); }, "'stale', which was freed"));

  const Graph graph(allocator, compute, [&] { write(*buffer, compute); });
  read(*bytes("not in the graph", 8, compute), compute);
  graph.launch(compute);
  EXPECT_TRUE(throws([&] { read(*buffer, upload); }, "after its use on stream 'compute'"));
  order(compute, upload);
  read(*buffer, upload);
  EXPECT_TRUE(throws([&] { graph.launch(compute); }, "graph: buffer 'logits' is used on stream 'compute'"));
  order(upload, compute);
  graph.launch(compute);
  buffer = {};
  EXPECT_TRUE(throws([&] { graph.launch(compute); }, "'logits', which was freed"));
  EXPECT_EQ(device.launches, 2);
}

TEST_F(CheckedAllocator, CopiesMustAgreeInTypeAndSize) {
  const Buffer small = bytes("small", 8, compute), large = allocator.allocate("large", DType::u8, 2, 8, compute);
  EXPECT_TRUE(throws([&] { copy(allocator, *small, *large, compute); }, "found [1, 8] uint8 and [2, 8] uint8"));
  EXPECT_TRUE(throws([&] { copy(allocator, *small, large->slice_columns(0, 4), compute); }, "contiguous"));
  EXPECT_TRUE(throws([&] { fill(allocator, large->slice_columns(0, 4), 0, compute); }, "with stride 8"));
}

TEST_F(PlainAllocator, AFreedBlockPassesToAnotherStreamOnlyBehindAnEvent) {
  const void* address = bytes("first", 1000, compute)->data;
  const Buffer too_early = bytes("too early", 1000, upload);
  EXPECT_NE(too_early->data, address);
  EXPECT_EQ(bytes("same stream", 1000, compute)->data, address);
  order(compute, upload);
  EXPECT_EQ(bytes("in order", 1000, upload)->data, address);
}

TEST_F(PlainAllocator, ASealedAllocatorServesItsPoolAndNothingElse) {
  allocator.reserve(1024);
  allocator.seal();
  const Buffer first = bytes("first", 700, compute), second = bytes("second", 1, compute);
  EXPECT_EQ(allocator.bytes_in_use(), 1024);
  EXPECT_TRUE(
      throws<OutOfMemoryError>([&] { bytes("third", 1, compute); }, "'third' (1 bytes) is not in the memory plan"));
  EXPECT_TRUE(throws<OutOfMemoryError>([&] { bytes("staging", 1, compute, Memory::pinned); }, "memory plan"));
  EXPECT_TRUE(throws<OutOfMemoryError>([&] { allocator.reserve(kMiB); }, "a pool of 1.00 MiB"));
  EXPECT_EQ(device.allocations, 1);
}

TEST_F(PlainAllocator, AnImpossibleSizeIsOutOfMemoryAndNamesTheBuffer) {
  EXPECT_TRUE(throws<OutOfMemoryError>([&] { bytes("cache", int64_t{1} << 60, compute); }, "buffer 'cache'"));
  EXPECT_TRUE(throws<OutOfMemoryError>([&] { allocator.allocate("cache", DType::f32, kGiB * 4, kGiB, compute); },
                                       "buffer 'cache'"));
  EXPECT_EQ(allocator.bytes_held(), 0);
}

TEST_F(PlainAllocator, BlocksNeverOverlapAndCoalesceWhenAllAreFreed) {
  constexpr int kBuffers = 32, kLargest = 4000;
  allocator.reserve(kMiB);
  allocator.seal();
  std::mt19937 random(1);
  std::vector<Buffer> buffers(kBuffers);
  for (int round = 0; round < 2000; ++round) {
    const uint8_t index = random() % kBuffers;
    Buffer& buffer = buffers[index];
    ASSERT_EQ(std::count(buffer->as<uint8_t>(), buffer->as<uint8_t>() + buffer->size(), index), buffer->size());
    buffer = bytes("piece", random() % kLargest, compute);
    ASSERT_EQ(reinterpret_cast<uintptr_t>(buffer->data) % 256, 0u);
    fill(allocator, *buffer, index, compute);
  }
  buffers.clear();
  EXPECT_EQ(allocator.bytes_in_use(), 0);
  EXPECT_EQ(bytes("whole", kMiB, compute)->bytes(), kMiB);
}

TEST_F(PlainAllocator, ACoalescedBlockWaitsForEveryStreamThatUsedIt) {
  allocator.reserve(512);
  allocator.seal();
  {
    const Buffer first = bytes("first", 256, compute), second = bytes("second", 256, upload);
  }
  EXPECT_THROW(bytes("both", 512, compute), OutOfMemoryError);
  EXPECT_THROW(bytes("both", 512, upload), OutOfMemoryError);
  order(upload, compute);
  EXPECT_NO_THROW(bytes("both", 512, compute));
}

TEST_F(PlainAllocator, SegmentsThatHappenToTouchAreNotCoalesced) {
  for (int i = 0; i < 8; ++i) allocator.reserve(4096);  // mmap lays whole pages side by side
  allocator.seal();
  EXPECT_THROW(bytes("across", 8192, compute), OutOfMemoryError);
}

TEST_F(SeparateAllocator, EachBufferIsAnExactAllocationOfItsOwnAndIsStillChecked) {
  allocator.reserve(kMiB);
  Buffer first = bytes("first", 100, compute);
  const Buffer second = bytes("second", 7, compute);
  EXPECT_EQ(device.allocations, 2);
  EXPECT_EQ(allocator.bytes_held(), 107);
  const Tensor stale = *first;
  first = {};
  EXPECT_EQ(allocator.bytes_held(), 7);
  EXPECT_TRUE(throws([&] { read(stale, compute); }, "'first', which was freed"));
}

}  // namespace
}  // namespace turbo::test
