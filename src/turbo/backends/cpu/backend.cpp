#include "turbo/backends/cpu/backend.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "turbo/backends/cpu/launch.h"
#include "turbo/backends/cpu/machine.h"
#include "turbo/core/host_device.h"

namespace turbo {
namespace {

// As the kernels do, it asks for memory well ahead, since the hardware's prefetcher stops at the end of each page.
void read_words(const uint64_t* words, int64_t count) {
  constexpr int64_t kLine = 64 / sizeof(uint64_t), kAhead = 4096 / sizeof(uint64_t);
  uint64_t sums[kLine] = {};
  for (int64_t first = 0; first + kLine <= count; first += kLine) {
    __builtin_prefetch(words + std::min(first + kAhead, count - 1));
    for (int64_t word = 0; word < kLine; ++word) sums[word] += words[first + word];
  }
  [[maybe_unused]] const volatile uint64_t sum = std::accumulate(sums, sums + kLine, uint64_t{0});
}

class CpuBackend final : public Backend {
 public:
  CpuBackend(int threads, Checks checks)
      : Backend(BackendKind::cpu, std::make_unique<HostDevice>(), checks),
        kernels_(cpu::choose_kernels(std::getenv("TURBO_ISA"))),
        pool_(threads) {}

  std::string name() const override { return std::string("cpu ") + kernels_.isa; }
  int64_t free_bytes() override { return cpu::available_memory(); }

  InputRounding input_rounding(const MatrixFormat& format) const override {
    return cpu::product_for(kernels_, format).rounding;
  }

  void read_through(const Tensor& bytes) override {
    constexpr int64_t kTaskWords = kMiB / sizeof(uint64_t);
    const int64_t words = bytes.bytes() / sizeof(uint64_t);
    pool_.run(ceil_div(words, kTaskWords), [&](int64_t task) {
      read_words(bytes.as<const uint64_t>() + task * kTaskWords, std::min(kTaskWords, words - task * kTaskWords));
    });
  }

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
