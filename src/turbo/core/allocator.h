// The stream-checked allocator, from which every device and pinned buffer comes.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "turbo/core/math.h"
#include "turbo/core/stream.h"
#include "turbo/core/tensor.h"

namespace turbo {

enum class Checks {
  off,
  on,        // uses are checked, buffers have guard bytes, and freed memory is filled with NaN
  separate,  // uses are checked, and each buffer is a driver allocation of its own, for compute-sanitizer
};

// TURBO_CHECK: unset or 0, 1, or "sanitizer".
Checks checks_from_environment();

enum class Access { read, write };

struct Use {
  const char* role;  // the argument's name, for messages
  Tensor tensor;
  Access access;
};

// The bytes that a buffer takes from a pool, for the memory plan. Guard bytes come on top, unplanned.
constexpr int64_t pooled_bytes(int64_t bytes) { return round_up(bytes > 0 ? bytes : 1, 256); }

// As a byte pattern, a NaN in every float type, and -1 as an index.
inline constexpr uint8_t kPoison = 0xff;

class Allocator;

// Owns a block, and frees it in the order of the stream that it was allocated on.
// That stream and the allocator must outlive it.
class Buffer {
 public:
  Buffer() = default;
  Buffer(Buffer&& other) noexcept { *this = std::move(other); }
  Buffer& operator=(Buffer&& other) noexcept;
  ~Buffer();

  const Tensor& operator*() const { return tensor_; }
  const Tensor* operator->() const { return &tensor_; }

 private:
  friend class Allocator;
  Allocator* allocator_ = nullptr;
  Tensor tensor_;
};

class Allocator {
 public:
  Allocator(Device& device, Checks checks);
  ~Allocator();

  // Takes a pool from the driver. A buffer that fits in no pool gets a driver allocation of its own.
  void reserve(int64_t bytes, Memory memory = Memory::device);
  // From now on, asking the driver for memory throws.
  void seal();
  // The contents are undefined. Pinned memory is also the host's to read and write, through `use_on_host`.
  Buffer allocate(std::string name, DType dtype, int64_t rows, int64_t columns, Stream& stream,
                  Memory memory = Memory::device);

  // Announces work that is about to go on a stream. With checks on, it throws unless each tensor is live, in bounds,
  // on this device, and ordered after its buffer's last conflicting use on any other stream.
  void use(const char* op, const std::vector<Use>& uses, Stream& stream);
  // The same for the host, which must have waited for those uses.
  void use_on_host(const char* op, const Use& use);
  // Throws if a guard byte has changed beside a buffer that work writes to. It does not wait for other streams, so
  // give it an idle one and it runs beside the next step.
  void verify_guards(Stream& stream);

  bool checking() const;
  Device& device() const;
  int64_t bytes_in_use(Memory memory = Memory::device) const;  // by live buffers, as `pooled_bytes` counts
  int64_t bytes_held(Memory memory = Memory::device) const;    // from the driver

 private:
  friend class Buffer;
  friend class Graph;
  void free(BufferId buffer) noexcept;
  // While `log` is set, `use` also appends to it.
  void log_uses(std::vector<Use>* log);

  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace turbo
