#include "turbo/core/allocator.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <utility>

#include "turbo/core/error.h"
#include "turbo/core/pool.h"

namespace turbo {
namespace {

constexpr int64_t kMaxElements = int64_t{1} << 60;  // so that a size in bytes cannot overflow
constexpr int64_t kGuardBytes = 256;
constexpr uint8_t kGuardByte = 0xfe;  // two make an fp16 NaN, so reading a guard shows too

// In memory: [guard][data][guard], where the second guard starts at the data's very end and takes in the padding.
struct Block {
  std::string name;
  Memory memory = Memory::device;
  Stream* stream = nullptr;
  char* data = nullptr;
  int64_t bytes = 0;
  bool written = false;        // by work, since the allocator was sealed
  std::vector<Moment> writes;  // the latest on each stream
  std::vector<Moment> uses;    // likewise, reads included

  const std::vector<Moment>& conflicts(Access access) const { return access == Access::write ? uses : writes; }
};

}  // namespace

Checks checks_from_environment() {
  const char* variable = std::getenv("TURBO_CHECK");
  const std::string value = variable ? variable : "";
  if (value.empty() || value == "0") return Checks::off;
  if (value == "1") return Checks::on;
  require(value == "sanitizer", "TURBO_CHECK: expected 0, 1 or sanitizer, found '", value, "'");
  return Checks::separate;
}

struct Allocator::State {
  State(Device& on, Checks mode)
      : device(on), checks(mode), device_pool(on, Memory::device), pinned_pool(on, Memory::pinned) {}

  Pool& pool(Memory memory) { return memory == Memory::device ? device_pool : pinned_pool; }
  int64_t guard() const { return checks == Checks::on ? kGuardBytes : 0; }
  int64_t extent(int64_t bytes) const { return pooled_bytes(bytes) + 2 * guard(); }

  char* take(const std::string& name, int64_t bytes, Stream& stream, Memory memory) {
    const bool separate = checks == Checks::separate;
    if (char* data = separate ? nullptr : pool(memory).take(extent(bytes), stream)) return data;
    require<OutOfMemoryError>(!sealed, "buffer '", name, "' (", format_bytes(bytes), ") is not in the memory plan");
    try {
      return pool(memory).take_new(separate ? std::max<int64_t>(bytes, 1) : extent(bytes));
    } catch (const OutOfMemoryError& error) {
      fail<OutOfMemoryError>("buffer '", name, "': ", error.what());
    }
  }

  Block& locate(const char* op, const Use& use, const Allocator* self) {
    const Tensor& tensor = use.tensor;
    require(tensor.buffer.allocator, op, ": ", use.role, " is plain host memory, not a buffer");
    require(tensor.buffer.allocator == self, op, ": ", use.role, " is on another device");
    const auto found = live.find(tensor.buffer.serial);
    if (found == live.end()) fail(op, ": ", use.role, " uses ", freed.at(tensor.buffer.serial));
    Block& block = found->second;
    const int64_t offset = tensor.as<char>() - block.data;
    require(offset >= 0 && offset + tensor.bytes() <= block.bytes, op, ": ", use.role, " spans bytes ", offset, " to ",
            offset + tensor.bytes(), " of buffer '", block.name, "', which has ", block.bytes);
    return block;
  }

  void report_fault() {
    if (!fault.empty()) fail(std::exchange(fault, {}));
  }

  void verify_guard(const Block& block, int64_t offset, int64_t bytes, Stream& stream) {
    std::vector<uint8_t> seen(bytes);
    device.copy(seen.data(), block.data + offset, bytes, stream.handle());
    stream.synchronize();
    const auto wrong = std::find_if(seen.begin(), seen.end(), [](uint8_t byte) { return byte != kGuardByte; });
    require(wrong == seen.end(), "buffer '", block.name, "' has ", block.bytes, " bytes, and was overrun at byte ",
            offset + (wrong - seen.begin()));
  }

  Device& device;
  Checks checks;
  Pool device_pool, pinned_pool;
  bool sealed = false;
  uint64_t last_serial = 0;
  std::map<uint64_t, Block> live;
  std::map<uint64_t, std::string> freed;  // with checks on, how to describe each one
  std::string fault;                      // found in a destructor, which cannot throw; the next check does
  std::vector<Use>* log = nullptr;
};

Buffer& Buffer::operator=(Buffer&& other) noexcept {
  if (this == &other) return *this;
  if (allocator_) allocator_->free(tensor_.buffer);
  allocator_ = std::exchange(other.allocator_, nullptr);
  tensor_ = std::exchange(other.tensor_, {});
  return *this;
}

Buffer::~Buffer() {
  if (allocator_) allocator_->free(tensor_.buffer);
}

Allocator::Allocator(Device& device, Checks checks) : state_(std::make_unique<State>(device, checks)) {}

Allocator::~Allocator() = default;

void Allocator::reserve(int64_t bytes, Memory memory) {
  require<OutOfMemoryError>(!state_->sealed, "a pool of ", format_bytes(bytes), " is not in the memory plan");
  if (state_->checks != Checks::separate && bytes > 0) state_->pool(memory).grow(pooled_bytes(bytes));
}

void Allocator::seal() {
  state_->sealed = true;
  for (auto& [serial, block] : state_->live) block.written = false;
}

Buffer Allocator::allocate(std::string name, DType dtype, int64_t rows, int64_t columns, Stream& stream,
                           Memory memory) {
  State& state = *state_;
  require(&stream.device() == &state.device, "buffer '", name, "': stream '", stream.name(), "' is on another device");
  require(rows >= 0 && columns >= 0, "buffer '", name, "' cannot have the shape [", rows, ", ", columns, "]");
  require<OutOfMemoryError>(rows == 0 || columns <= kMaxElements / rows, "buffer '", name, "': [", rows, ", ", columns,
                            "] is more than any device holds");
  const int64_t bytes = rows * columns * size_of(dtype), guard = state.guard();
  char* data = state.take(name, bytes, stream, memory) + guard;
  Block& block = state.live[++state.last_serial] = {std::move(name), memory, &stream, data, bytes, false, {}, {}};

  Buffer buffer;
  buffer.allocator_ = this;
  buffer.tensor_ = {data, dtype, rows, columns, columns, {this, state.last_serial}};
  if (guard > 0) {
    state.device.fill(data - guard, kGuardByte, guard, stream.handle());
    state.device.fill(data + bytes, kGuardByte, pooled_bytes(bytes) - bytes + guard, stream.handle());
  }
  // The block's last owner may still be running on this stream, so allocating counts as a write there.
  block.uses = block.writes = {stream.tick()};
  // The host may write to pinned memory at once, and any stream may read a guard.
  if (memory == Memory::pinned || guard > 0) stream.synchronize();
  return buffer;
}

void Allocator::free(BufferId buffer) noexcept {
  State& state = *state_;
  Block block = std::move(state.live.extract(buffer.serial).mapped());
  Stream& stream = *block.stream;
  if (checking()) {
    state.freed[buffer.serial] = concat("buffer '", block.name, "', which was freed on stream '", stream.name(), "'");
    for (const Moment& use : block.uses) {
      if (stream.follows(use)) continue;
      state.fault = concat("buffer '", block.name, "' was freed on stream '", stream.name(),
                           "' with no event after its use on stream '", use.stream_name, "'");
    }
  }
  try {
    if (state.checks == Checks::separate) {
      stream.synchronize();
      return state.pool(block.memory).release(block.data);
    }
    // A sealed pool has no next owner to protect, and filling a cache that was never touched would commit it all.
    if (checking() && !state.sealed) state.device.fill(block.data, kPoison, block.bytes, stream.handle());
    keep_latest(block.uses, stream.tick());
    state.pool(block.memory).give_back(block.data - state.guard(), state.extent(block.bytes), std::move(block.uses));
  } catch (const std::exception&) {
    // The device has faulted. The block stays out of the pool, and goes back to the driver with its segment.
  }
}

void Allocator::use(const char* op, const std::vector<Use>& uses, Stream& stream) {
  State& state = *state_;
  if (!checking()) return;
  state.report_fault();
  require(&stream.device() == &state.device, op, ": stream '", stream.name(), "' is on another device");
  const Moment now = stream.tick();
  for (const Use& use : uses) {
    if (!use.tensor) continue;
    Block& block = state.locate(op, use, this);
    for (const Moment& earlier : block.conflicts(use.access)) {
      require(stream.follows(earlier), op, ": buffer '", block.name, "' is used on stream '", stream.name(),
              "' with no event after its use on stream '", earlier.stream_name, "'");
    }
    keep_latest(block.uses, now);
    if (use.access == Access::write) {
      keep_latest(block.writes, now);
      block.written = true;
    }
    if (state.log) state.log->push_back(use);
  }
}

void Allocator::use_on_host(const char* op, const Use& use) {
  if (!checking()) return;
  const Block& block = state_->locate(op, use, this);
  require(block.memory == Memory::pinned, op, ": buffer '", block.name, "' is not pinned, so the host cannot use it");
  for (const Moment& earlier : block.conflicts(use.access)) {
    require(Stream::finished(state_->device, earlier), op, ": buffer '", block.name,
            "' is used on the host, which has not waited for its use on stream '", earlier.stream_name, "'");
  }
}

void Allocator::verify_guards(Stream& stream) {
  State& state = *state_;
  state.report_fault();
  if (state.guard() == 0) return;
  for (const auto& [serial, block] : state.live) {
    if (!block.written) continue;
    state.verify_guard(block, -kGuardBytes, kGuardBytes, stream);
    state.verify_guard(block, block.bytes, pooled_bytes(block.bytes) - block.bytes + kGuardBytes, stream);
  }
}

void Allocator::log_uses(std::vector<Use>* log) { state_->log = log; }

bool Allocator::checking() const { return state_->checks != Checks::off; }

Device& Allocator::device() const { return state_->device; }

int64_t Allocator::bytes_in_use(Memory memory) const {
  int64_t bytes = 0;
  for (const auto& [serial, block] : state_->live) bytes += block.memory == memory ? pooled_bytes(block.bytes) : 0;
  return bytes;
}

int64_t Allocator::bytes_held(Memory memory) const { return state_->pool(memory).bytes_held(); }

}  // namespace turbo
