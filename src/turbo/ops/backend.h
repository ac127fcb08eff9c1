#pragma once

#include <memory>
#include <string>
#include <vector>

#include "turbo/core/allocator.h"
#include "turbo/ops/footprint.h"
#include "turbo/ops/ops.h"

namespace turbo {

// One device and the kernels for it. Callers use the public half, which validates shapes and checks buffers;
// a back end implements the protected half, and may trust its arguments.
// Every stream, buffer and matrix made from a back end is destroyed before it.
class Backend {
 public:
  virtual ~Backend() = default;

  // "cuda sm_70", "cpu avx2" or "reference".
  virtual std::string name() const = 0;
  // What the device could still give this process: on the CPU, within the container's limit.
  virtual int64_t free_bytes() = 0;
  BackendKind kind() const { return kind_; }
  Footprint footprint() const { return footprint_of(kind_); }
  Device& device() { return *device_; }
  Allocator& allocator() { return allocator_; }
  // Ops share the scratch buffer, so they run on this stream, or on one that is ordered with it by events.
  Stream& stream() { return stream_; }

  // Allocates the scratch buffer. It comes before any matrix or op.
  void prepare(const OpLimits& limits);

  // Each row must then be written once. A card reads a pinned matrix in place, over its bus, which suits only Embed.
  Matrix create_matrix(std::string name, const MatrixShape& shape, Memory memory = Memory::device);
  // Packs row r of `part` as row first_row + r * row_step. `part` may be freed on return.
  void write_rows(Matrix& matrix, const HostMatrix& part, int64_t first_row = 0, int64_t row_step = 1);

  virtual InputRounding input_rounding(const MatrixFormat&) const { return InputRounding::none; }

  // Chooses kernels for these products, at any number of tokens up to theirs. It overwrites their outputs.
  virtual void tune(const std::vector<Linear>&) {}

  void run(const Op& op, Stream& stream);

  // The names of the kernels that could serve an op; one empty name if there is no choice. Tuning may pick any of
  // them, so a check runs them all.
  virtual std::vector<std::string> variants(const Op&) { return {""}; }
  void run(const Op& op, Stream& stream, size_t variant);

  // Reads every byte of a buffer as fast as the device can, on `stream()`: see read_bandwidth.
  virtual void read_through(const Tensor& bytes);

 protected:
  Backend(BackendKind kind, std::unique_ptr<Device> device, Checks checks);

  const OpLimits& limits() const { return limits_; }
  const Tensor& scratch() const { return *scratch_; }  // [1, scratch_bytes] u8

  // The validation and checks of `run`, without the launch.
  void admit(const Op& op, Stream& stream);

  // Called once the scratch buffer exists.
  virtual void on_prepare() {}
  // `matrix.storage` is all zeros before the first call.
  virtual void pack(Matrix& matrix, const HostMatrix& part, int64_t first_row, int64_t row_step) = 0;
  virtual void launch(const Op& op, Stream& stream) = 0;
  virtual void launch_variant(const Op& op, Stream& stream, size_t) { launch(op, stream); }

 private:
  BackendKind kind_;
  std::unique_ptr<Device> device_;
  Allocator allocator_;
  Stream stream_;
  OpLimits limits_;
  Buffer scratch_;
};

}  // namespace turbo
