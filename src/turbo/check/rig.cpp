#include "turbo/check/rig.h"

#include <algorithm>

#include "turbo/check/compare.h"
#include "turbo/core/transfer.h"
#include "turbo/ops/reference/backend.h"

namespace turbo::check {

Tensor Rig::blank(std::string name, DType dtype, int64_t rows, int64_t columns) {
  buffers_.push_back(backend_.allocator().allocate(std::move(name), dtype, rows, columns, backend_.stream()));
  fill(backend_.allocator(), *buffers_.back(), kPoison, backend_.stream());
  return *buffers_.back();
}

Tensor Rig::floats(std::string name, DType dtype, int64_t rows, const std::vector<float>& values) {
  const Tensor tensor = blank(std::move(name), dtype, rows, values.size() / rows);
  std::vector<uint8_t> bytes(values.size() * size_of(dtype));
  narrow(values.data(), bytes.data(), dtype, values.size());
  write(tensor, bytes);
  return tensor;
}

std::vector<float> Rig::read_floats(const Tensor& tensor) {
  std::vector<float> values(tensor.size());
  widen(read<uint8_t>(tensor).data(), tensor.dtype, values.data(), tensor.size());
  return values;
}

void Rig::run(const Op& op) {
  backend_.run(op, backend_.stream());
  finish();
}

double Rig::run_every_variant(const Op& op, const std::function<double()>& judge) {
  const std::vector<std::string> names = backend_.variants(op);
  double share = 0;
  std::string failures;
  for (size_t variant = 0; variant < names.size(); ++variant) {
    const auto note = [&](const Error& error) -> const std::string& {
      const std::string& name = names[variant];
      return failures +=
             concat(failures.empty() ? "" : "\n", name.empty() ? "" : "kernel " + name + ": ", error.what());
    };
    try {
      backend_.run(op, backend_.stream(), variant);
      finish();
      share = std::max(share, judge());
    } catch (const Mismatch& error) {
      note(error);
    } catch (const DeviceError& error) {
      throw DeviceError(note(error));
    } catch (const Error& error) {
      throw Mismatch(note(error));  // a broken guard would be blamed on every later kernel too
    }
  }
  require<Mismatch>(failures.empty(), failures);
  return share;
}

void Rig::finish() {
  backend_.stream().synchronize();
  backend_.allocator().verify_guards(backend_.stream());
}

void Rig::upload(const Tensor& tensor, const void* data, int64_t bytes) {
  require(bytes == tensor.bytes(), "cannot write ", bytes, " bytes to ", tensor);
  copy(backend_.allocator(), tensor, Tensor::host(data, tensor.dtype, tensor.rows, tensor.columns), backend_.stream());
}

void Rig::download(const Tensor& tensor, void* data) {
  copy(backend_.allocator(), Tensor::host(data, tensor.dtype, tensor.rows, tensor.columns), tensor, backend_.stream());
}

void prepare_poisoned(Backend& backend, const OpLimits& limits) {
  // The allocator fills this with NaN as it frees it, and then hands it out again.
  backend.allocator().allocate("poison", DType::u8, 1, backend.footprint().scratch_bytes(limits), backend.stream());
  backend.prepare(limits);
}

std::unique_ptr<Backend> open_reference(const OpLimits& limits) {
  std::unique_ptr<Backend> reference = make_reference_backend(Checks::on);
  reference->prepare(limits);
  return reference;
}

std::vector<float> rounded(std::vector<float> values, DType dtype) {
  std::vector<uint8_t> bytes(values.size() * size_of(dtype));
  narrow(values.data(), bytes.data(), dtype, values.size());
  widen(bytes.data(), dtype, values.data(), values.size());
  return values;
}

}  // namespace turbo::check
