#include "turbo/core/transfer.h"

#include "turbo/core/error.h"

namespace turbo {

void copy(Allocator& allocator, const Tensor& target, const Tensor& source, Stream& stream) {
  require(target.contiguous() && source.contiguous() && target.dtype == source.dtype && target.size() == source.size(),
          "copy: expected contiguous tensors of one type and size, found ", target, " and ", source);
  if (target.size() == 0) return;
  std::vector<Use> uses;
  if (source.buffer.allocator) uses.push_back({"source", source, Access::read});
  if (target.buffer.allocator) uses.push_back({"target", target, Access::write});
  allocator.use("copy", uses, stream);
  allocator.device().copy(target.data, source.data, target.bytes(), stream.handle());
  if (uses.size() < 2) stream.synchronize();
}

void fill(Allocator& allocator, const Tensor& target, uint8_t byte, Stream& stream) {
  require(target.contiguous(), "fill: expected a contiguous tensor, found ", target, " with stride ", target.stride);
  if (target.size() == 0) return;
  allocator.use("fill", {{"target", target, Access::write}}, stream);
  allocator.device().fill(target.data, byte, target.bytes(), stream.handle());
}

}  // namespace turbo
