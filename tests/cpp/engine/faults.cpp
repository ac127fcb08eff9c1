#include "engine/faults.h"

#include <future>

#include "turbo/core/error.h"

namespace turbo::test {
namespace {

using Shared = std::shared_ptr<Devices>;  // the real ones

class FaultyDevice : public Device {
 public:
  FaultyDevice(Shared real, int rank, Faults& faults)
      : owner_(std::move(real)), real_(owner_->backends[rank]->device()), rank_(rank), faults_(faults) {}

  void pass(Site site) { require<DeviceError>(!faults_.strikes(site, rank_), Faults::kMessage); }

  void bind_thread() override { real_.bind_thread(); }
  void* allocate(Memory memory, int64_t bytes) override {
    return take([&] { return real_.allocate(memory, bytes); });
  }
  void release(Memory memory, void* data, int64_t bytes) noexcept override {
    --faults_.held, real_.release(memory, data, bytes);
  }
  void copy(void* target, const void* source, int64_t bytes, Handle stream) override {
    real_.copy(target, source, bytes, stream);
  }
  void fill(void* target, uint8_t byte, int64_t bytes, Handle stream) override {
    real_.fill(target, byte, bytes, stream);
  }

  Handle create_stream() override {
    return take([&] { return real_.create_stream(); });
  }
  void destroy_stream(Handle stream) noexcept override { --faults_.held, real_.destroy_stream(stream); }
  void synchronize_stream(Handle stream) override { real_.synchronize_stream(stream); }

  Handle create_event() override {
    return take([&] { return real_.create_event(); });
  }
  void destroy_event(Handle event) noexcept override { --faults_.held, real_.destroy_event(event); }
  void record_event(Handle event, Handle stream) override { real_.record_event(event, stream); }
  void wait_event(Handle event, Handle stream) override { real_.wait_event(event, stream); }
  void synchronize_event(Handle event) override { pass(Site::wait), real_.synchronize_event(event); }

  Handle capture_graph(Handle stream, const std::function<void()>& enqueue) override {
    return take([&] { return real_.capture_graph(stream, enqueue); });
  }
  void destroy_graph(Handle graph) noexcept override { --faults_.held, real_.destroy_graph(graph); }
  void launch_graph(Handle graph, Handle stream) override { pass(Site::op), real_.launch_graph(graph, stream); }

 private:
  void* take(const std::function<void*()>& acquire) {
    require<OutOfMemoryError>(!faults_.strikes(Site::allocation, rank_), Faults::kMessage);
    void* taken = acquire();
    ++faults_.held;
    return taken;
  }

  Shared owner_;
  Device& real_;
  int rank_;
  Faults& faults_;
};

// Buffers come from this one's allocator. The real back end checks none, and only lends its kernels.
class FaultyBackend : public Backend {
 public:
  FaultyBackend(const Shared& real, int rank, Checks checks, Faults& faults)
      : Backend(real->backends[rank]->kind(), std::make_unique<FaultyDevice>(real, rank, faults), checks),
        real_(*real->backends[rank]) {}

  std::string name() const override { return real_.name(); }
  int64_t free_bytes() override { return real_.free_bytes(); }
  InputRounding input_rounding(const MatrixFormat& format) const override { return real_.input_rounding(format); }

 private:
  void on_prepare() override {
    real_.prepare(limits());
    real_.stream().synchronize();
  }
  void pack(Matrix& matrix, const HostMatrix& part, int64_t first_row, int64_t row_step) override {
    stream().synchronize();
    real_.write_rows(matrix, part, first_row, row_step);
  }
  void launch(const Op& op, Stream& stream) override {
    static_cast<FaultyDevice&>(device()).pass(Site::op);
    real_.run(op, stream);
  }

  Backend& real_;
};

class FaultyTransport : public Transport {
 public:
  FaultyTransport(std::unique_ptr<Group> real, Faults& faults) : real_(std::move(real)), faults_(faults) {}

  std::string name() const override { return real_->transport_name(); }

  void launch(int rank, const Collective& collective, Stream& stream) override {
    require<DeviceError>(!faults_.strikes(Site::collective, rank), Faults::kMessage);
    if (faults_.strikes(Site::stall, rank)) aborted_.get_future().wait();
    Communicator& real = real_->at(rank);
    switch (collective.kind) {
      case Collective::Kind::all_reduce: return real.all_reduce(collective.values, stream);
      case Collective::Kind::gather: return real.gather(collective.values, collective.gathered, stream);
      case Collective::Kind::broadcast: return real.broadcast(collective.values, stream);
    }
  }

  void abort() noexcept override {
    real_->abort("aborted from outside");
    aborted_.set_value();
  }

 private:
  std::unique_ptr<Group> real_;
  Faults& faults_;
  std::promise<void> aborted_;
};

}  // namespace

Devices open_faulty_devices(const Ranks& ranks, Checks checks, Faults& faults) {
  const auto real = std::make_shared<Devices>(open_devices(ranks, Checks::off));
  Devices devices;
  devices.share_a_card = real->share_a_card;
  std::vector<Backend*> opened;
  for (int rank = 0; rank < ranks.count; ++rank) {
    real->backends[rank]->device().bind_thread();
    opened.push_back(devices.backends.emplace_back(std::make_unique<FaultyBackend>(real, rank, checks, faults)).get());
  }
  if (real->group)
    devices.group = std::make_unique<Group>(opened, std::make_unique<FaultyTransport>(std::move(real->group), faults));
  return devices;
}

}  // namespace turbo::test
