#include "turbo/ops/backend.h"

#include <numeric>

#include "turbo/core/error.h"
#include "turbo/core/transfer.h"
#include "turbo/ops/validate.h"

namespace turbo {

Backend::Backend(BackendKind kind, std::unique_ptr<Device> device, Checks checks)
    : kind_(kind), device_(std::move(device)), allocator_(*device_, checks), stream_(*device_, "compute") {}

void Backend::prepare(const OpLimits& limits) {
  limits_ = limits;
  scratch_ = allocator_.allocate("scratch", DType::u8, 1, footprint().scratch_bytes(limits), stream_);
  on_prepare();
}

Matrix Backend::create_matrix(std::string name, const MatrixShape& shape, Memory memory) {
  validate_shape(name, shape);
  const int64_t bytes = footprint().matrix_bytes(shape);
  Matrix matrix{shape, allocator_.allocate(std::move(name), DType::u8, 1, bytes, stream_, memory)};
  fill(allocator_, *matrix.storage, 0, stream_);
  return matrix;
}

void Backend::write_rows(Matrix& matrix, const HostMatrix& part, int64_t first_row, int64_t row_step) {
  require(static_cast<bool>(scratch()), "write_rows: the back end has not been prepared");
  validate_rows(matrix.shape, part, first_row, row_step);
  allocator_.use("write_rows", {{"matrix", *matrix.storage, Access::write}, {"scratch", scratch(), Access::write}},
                 stream_);
  pack(matrix, part, first_row, row_step);
}

void Backend::run(const Op& op, Stream& stream) {
  admit(op, stream);
  launch(op, stream);
}

void Backend::run(const Op& op, Stream& stream, size_t variant) {
  admit(op, stream);
  require(variant < variants(op).size(), name_of(op), ": there is no variant ", variant);
  launch_variant(op, stream, variant);
}

void Backend::admit(const Op& op, Stream& stream) {
  require(static_cast<bool>(scratch()), name_of(op), ": the back end has not been prepared");
  validate(op, footprint(), limits_);
  if (allocator_.checking()) {
    std::vector<Use> uses = uses_of(op);
    uses.push_back({"scratch", scratch(), Access::write});
    allocator_.use(name_of(op), uses, stream);
  }
}

void Backend::read_through(const Tensor& bytes) {
  const auto* words = bytes.as<const uint64_t>();
  [[maybe_unused]] const volatile uint64_t sum = std::accumulate(words, words + bytes.bytes() / 8, uint64_t{0});
}

}  // namespace turbo
