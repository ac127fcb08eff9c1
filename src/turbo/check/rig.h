// The checks in this folder build a random case, run it on the reference, and compare any other back end with that.
// They need no test framework. Each has `limits()`, the least that a back end must be prepared for, and
// `run(backend)`, which throws a Mismatch or returns the largest share of a tolerance that was used.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "turbo/ops/backend.h"

namespace turbo::check {

// Holds the buffers of one case, and moves values between them and the host.
class Rig {
 public:
  explicit Rig(Backend& backend) : backend_(backend) {}

  Backend& backend() { return backend_; }
  DType act() const { return backend_.footprint().activation; }

  // Every byte is kPoison.
  Tensor blank(std::string name, DType dtype, int64_t rows, int64_t columns);
  // Rounds the values to `dtype`.
  Tensor floats(std::string name, DType dtype, int64_t rows, const std::vector<float>& values);
  // A row for each record, of int32 columns.
  template <class Record>
  Tensor records(std::string name, const std::vector<Record>& values) {
    const Tensor tensor = blank(std::move(name), DType::i32, values.size(), kRecordColumns<Record>);
    write(tensor, values);
    return tensor;
  }

  // These take the bytes of a contiguous tensor as they are.
  template <class T>
  void write(const Tensor& tensor, const std::vector<T>& values) {
    upload(tensor, values.data(), values.size() * sizeof(T));
  }
  template <class T>
  std::vector<T> read(const Tensor& tensor) {
    std::vector<T> values(tensor.bytes() / sizeof(T));
    download(tensor, values.data());
    return values;
  }
  std::vector<float> read_floats(const Tensor& tensor);

  // Waits for the op, and throws if it wrote outside a buffer.
  void run(const Op& op);
  // Calls `judge` after each kernel that could serve the op, and returns its largest result. It goes on after a
  // Mismatch, and what it throws names the kernels at fault.
  double run_every_variant(const Op& op, const std::function<double()>& judge);
  void finish();

 private:
  void upload(const Tensor& tensor, const void* data, int64_t bytes);
  void download(const Tensor& tensor, void* data);

  Backend& backend_;
  std::vector<Buffer> buffers_;
};

// Prepares the back end so that its scratch buffer starts as NaN.
void prepare_poisoned(Backend& backend, const OpLimits& limits);

std::unique_ptr<Backend> open_reference(const OpLimits& limits);

// The nearest values that `dtype` holds. Inputs go through fp16, so that every back end sees the same ones.
std::vector<float> rounded(std::vector<float> values, DType dtype = DType::f16);

}  // namespace turbo::check
