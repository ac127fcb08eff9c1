#include "turbo/ops/reference/backend.h"

#include <unistd.h>

#include "turbo/core/host_device.h"
#include "turbo/ops/reference/kernels.h"

namespace turbo {
namespace {

class ReferenceBackend final : public Backend {
 public:
  explicit ReferenceBackend(Checks checks) : Backend(BackendKind::reference, std::make_unique<HostDevice>(), checks) {}

  std::string name() const override { return "reference"; }
  // Only small cases run here, so the machine's size is a good enough answer.
  int64_t free_bytes() override { return int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE); }

 private:
  void pack(Matrix& matrix, const HostMatrix& part, int64_t first_row, int64_t row_step) override {
    reference::pack(matrix, part, first_row, row_step);
  }

  void launch(const Op& op, Stream&) override {
    std::visit([](const auto& arguments) { reference::run(arguments); }, op);
  }
};

}  // namespace

std::unique_ptr<Backend> make_reference_backend(Checks checks) { return std::make_unique<ReferenceBackend>(checks); }

}  // namespace turbo
