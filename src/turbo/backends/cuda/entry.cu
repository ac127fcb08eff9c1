// The CUDA back end, and the function through which the runtime opens it.
#include <algorithm>
#include <cctype>
#include <cstring>

#include "turbo/backends/cuda/device.h"
#include "turbo/backends/cuda/experts/experts.h"
#include "turbo/backends/cuda/gemm/pack.h"
#include "turbo/backends/cuda/gemm/tuner.h"
#include "turbo/backends/cuda/kernels.h"
#include "turbo/backends/cuda_entry.h"
#include "turbo/core/transfer.h"

namespace turbo::cuda {
namespace {

class CudaBackend final : public Backend {
 public:
  // Kernels are loaded here, so that the memory they take is gone before the plan asks what is free.
  explicit CudaBackend(const BackendOptions& options)
      : Backend(BackendKind::cuda, std::make_unique<CudaDevice>(options.ordinal), options.checks),
        tuning_folder_(options.tuning_folder),
        counters_(allocator().allocate("counters", DType::i32, 1, kCounters, stream())) {
    load_step_kernels();
    load_embed_kernels();
    load_norm_kernels();
    load_attention_kernels();
    load_delta_net_kernels();
    load_sample_kernels();
    load_expert_kernels();
    load_vision_kernels();
    fill(allocator(), *counters_, 0, stream());
  }

  std::string name() const override { return concat("cuda sm_", kArch, kArch == 90 ? "a" : ""); }

  int64_t free_bytes() override {
    card().bind_thread();
    return card().free_bytes();
  }

  void tune(const std::vector<Linear>& ops) override {
    for (const Linear& op : ops) admit(op, stream());
    std::string file = concat("gemm ", card().name(), " sm_", kArch);
    std::replace_if(file.begin(), file.end(), [](unsigned char c) { return !std::isalnum(c); }, '_');
    cuda::tune(gemm_, ops, tuning_folder_.empty() ? "" : concat(tuning_folder_, "/", file, ".txt"), device(),
               launcher(stream()));
  }

  std::vector<std::string> variants(const Op& op) override {
    if (const auto* experts = std::get_if<MixExperts>(&op)) return cuda::variants(*experts);
    const auto* linear = std::get_if<Linear>(&op);
    if (!linear) return Backend::variants(op);
    std::vector<std::string> names;
    for (const GemmChoice& choice : gemm_.candidates(GemmClass(*linear), launcher(stream()))) {
      names.push_back(choice.name());
    }
    return names;
  }

  void read_through(const Tensor& bytes) override { cuda::read_through(bytes, launcher(stream())); }

 private:
  void pack(Matrix& matrix, const HostMatrix& part, int64_t first_row, int64_t row_step) override {
    pack_rows(matrix, part, first_row, row_step, launcher(stream()));
  }

  void launch(const Op& op, Stream& stream) override {
    std::visit([&](const auto& arguments) { dispatch(arguments, launcher(stream)); }, op);
  }
  void launch_variant(const Op& op, Stream& stream, size_t variant) override {
    if (const auto* experts = std::get_if<MixExperts>(&op)) return cuda::launch(*experts, variant, launcher(stream));
    const auto* linear = std::get_if<Linear>(&op);
    if (!linear) return launch(op, stream);
    Gemm::launch(*linear, gemm_.candidates(GemmClass(*linear), launcher(stream))[variant], launcher(stream));
  }
  void dispatch(const Linear& op, const Launcher& launcher) { gemm_.launch(op, launcher); }
  template <class Arguments>
  void dispatch(const Arguments& op, const Launcher& launcher) {
    cuda::launch(op, launcher);
  }

  CudaDevice& card() { return static_cast<CudaDevice&>(device()); }

  Launcher launcher(const Stream& on) {
    return {static_cast<cudaStream_t>(on.handle()), card().multiprocessors(), scratch().as<char>(), scratch().bytes(),
            counters_->as<int>()};
  }

  std::string tuning_folder_;
  Buffer counters_;
  Gemm gemm_;
};

}  // namespace
}  // namespace turbo::cuda

turbo::Backend* turbo_open_cuda(const char* build_id, const turbo::BackendOptions* options) {
  return std::strcmp(build_id, TURBO_BUILD_ID) == 0 ? new turbo::cuda::CudaBackend(*options) : nullptr;
}
