#include "support/wrong_kernel.h"

#include "support/backends.h"
#include "turbo/core/error.h"
#include "turbo/ops/validate.h"

namespace turbo::test {
namespace {

constexpr int kThreads = 2;

// Lends a back end's device to another.
class LentDevice : public Device {
 public:
  explicit LentDevice(std::shared_ptr<Backend> owner) : owner_(std::move(owner)), real_(owner_->device()) {}

  void bind_thread() override { real_.bind_thread(); }
  void* allocate(Memory memory, int64_t bytes) override { return real_.allocate(memory, bytes); }
  void release(Memory memory, void* data, int64_t bytes) noexcept override { real_.release(memory, data, bytes); }
  void copy(void* to, const void* from, int64_t bytes, Handle stream) override { real_.copy(to, from, bytes, stream); }
  void fill(void* to, uint8_t byte, int64_t bytes, Handle stream) override { real_.fill(to, byte, bytes, stream); }
  Handle create_stream() override { return owner_->stream().handle(); }
  void destroy_stream(Handle) noexcept override {}
  void synchronize_stream(Handle stream) override { real_.synchronize_stream(stream); }
  Handle create_event() override { return real_.create_event(); }
  void destroy_event(Handle event) noexcept override { real_.destroy_event(event); }
  void record_event(Handle event, Handle stream) override { real_.record_event(event, stream); }
  void wait_event(Handle event, Handle stream) override { real_.wait_event(event, stream); }
  void synchronize_event(Handle event) override { real_.synchronize_event(event); }
  Handle capture_graph(Handle on, const std::function<void()>& work) override { return real_.capture_graph(on, work); }
  void destroy_graph(Handle graph) noexcept override { real_.destroy_graph(graph); }
  void launch_graph(Handle graph, Handle stream) override { real_.launch_graph(graph, stream); }

 private:
  std::shared_ptr<Backend> owner_;
  Device& real_;
};

Tensor result_of(const BeginStep& op) { return op.batch.positions; }
Tensor result_of(const CopyBlocks& op) { return op.pool; }
Tensor result_of(const RopeAndCache& op) { return op.queries; }
Tensor result_of(const Accept& op) { return op.slots; }
Tensor result_of(const Sample& op) { return op.chosen; }
Tensor result_of(const CutPatches& op) { return op.patches; }
Tensor result_of(const AddAndNorm& op) { return op.x; }
Tensor result_of(const PatchRope& op) { return op.keys; }
template <class Arguments>
Tensor result_of(const Arguments& op) {
  return op.out;
}

// Buffers come from this one's allocator. The real back end checks none, and only lends its kernels.
class WrongBackend : public Backend {
 public:
  WrongBackend(const std::shared_ptr<Backend>& real, WrongKernel& wrong)
      : Backend(real->kind(), std::make_unique<LentDevice>(real), Checks::on), real_(*real), wrong_(wrong) {}

  std::string name() const override { return real_.name(); }
  int64_t free_bytes() override { return real_.free_bytes(); }
  InputRounding input_rounding(const MatrixFormat& format) const override { return real_.input_rounding(format); }
  std::vector<std::string> variants(const Op& op) override { return real_.variants(op); }

 private:
  void on_prepare() override { real_.prepare(limits()); }
  void pack(Matrix& matrix, const HostMatrix& part, int64_t first_row, int64_t row_step) override {
    real_.write_rows(matrix, part, first_row, row_step);
  }
  void launch(const Op& op, Stream& stream) override { launch_variant(op, stream, 0); }

  void launch_variant(const Op& op, Stream& stream, size_t index) override {
    const std::string variant = variants(op)[index];
    wrong_.ops_run.insert(name_of(op));
    wrong_.variants_run.insert(variant);
    real_.run(op, stream, index);
    if (name_of(op) != wrong_.op || (!wrong_.variant.empty() && variant != wrong_.variant)) return;
    require<DeviceError>(!wrong_.faults, "a planted fault");
    const Tensor result = std::visit([](const auto& arguments) { return result_of(arguments); }, op);
    device().fill(result.as<void>(), 0x5a, size_of(result.dtype), stream.handle());
  }

  Backend& real_;
  WrongKernel& wrong_;
};

}  // namespace

check::Subject subject_with(BackendKind kind, WrongKernel& wrong) {
  return {"the test's device", kind, kThreads,
          [kind, &wrong] { return std::make_unique<WrongBackend>(open(kind, kThreads, "", Checks::off), wrong); }};
}

}  // namespace turbo::test
