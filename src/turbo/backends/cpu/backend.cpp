#include "turbo/backends/cpu/backend.h"

#include <cstdlib>

#include "turbo/backends/cpu/launch.h"
#include "turbo/backends/cpu/machine.h"
#include "turbo/core/host_device.h"

namespace turbo {
namespace {

class CpuBackend final : public Backend {
 public:
  CpuBackend(int threads, Checks checks)
      : Backend(BackendKind::cpu, std::make_unique<HostDevice>(), checks),
        kernels_(cpu::choose_kernels(std::getenv("TURBO_ISA"))),
        pool_(threads) {}

  std::string name() const override { return std::string("cpu ") + kernels_.isa; }
  int64_t free_bytes() override { return cpu::available_memory(); }

 private:
  void pack(Matrix& matrix, const HostMatrix& part, int64_t first_row, int64_t row_step) override {
    cpu::pack(pool_, matrix, part, first_row, row_step);
  }

  void launch(const Op& op, Stream&) override {
    std::visit([this](const auto& arguments) { cpu::launch({kernels_, pool_, scratch()}, arguments); }, op);
  }

  cpu::Kernels kernels_;
  cpu::ThreadPool pool_;
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend(int threads, Checks checks) {
  return std::make_unique<CpuBackend>(threads, checks);
}

int default_threads() { return cpu::usable_cores(cpu::allowed_cpus()); }

}  // namespace turbo
