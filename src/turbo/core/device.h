// What turbo needs from a device's driver: raw memory, ordered queues, and graphs.
// Only core calls these. Everything above goes through Stream, Event and Allocator, which add the checks.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <vector>

namespace turbo {

enum class Memory { device, pinned };

// For each stream of a device, the number of its operations that are known to come before some point.
class Clock {
 public:
  uint64_t at(size_t stream) const { return stream < ticks_.size() ? ticks_[stream] : 0; }
  void advance(size_t stream, uint64_t tick) {
    if (stream >= ticks_.size()) ticks_.resize(stream + 1);
    ticks_[stream] = std::max(ticks_[stream], tick);
  }
  void join(const Clock& other) {
    for (size_t stream = 0; stream < other.ticks_.size(); ++stream) advance(stream, other.ticks_[stream]);
  }

 private:
  std::vector<uint64_t> ticks_;
};

// One thread at a time drives a device and all that was made from it.
class Device {
 public:
  using Handle = void*;  // the driver's stream, event or graph

  virtual ~Device() = default;

  // A thread calls this before it first drives the device.
  virtual void bind_thread() = 0;

  // Aligned to 256 bytes. Throws OutOfMemoryError.
  virtual void* allocate(Memory memory, int64_t bytes) = 0;
  virtual void release(Memory memory, void* data, int64_t bytes) noexcept = 0;
  // Between any two of device, pinned and plain host memory.
  virtual void copy(void* target, const void* source, int64_t bytes, Handle stream) = 0;
  virtual void fill(void* target, uint8_t byte, int64_t bytes, Handle stream) = 0;

  virtual Handle create_stream() = 0;
  virtual void destroy_stream(Handle stream) noexcept = 0;
  virtual void synchronize_stream(Handle stream) = 0;

  virtual Handle create_event() = 0;
  virtual void destroy_event(Handle event) noexcept = 0;
  virtual void record_event(Handle event, Handle stream) = 0;
  virtual void wait_event(Handle event, Handle stream) = 0;
  virtual void synchronize_event(Handle event) = 0;

  // Records what `enqueue` puts on the stream, without running it.
  virtual Handle capture_graph(Handle stream, const std::function<void()>& enqueue) = 0;
  virtual void destroy_graph(Handle graph) noexcept = 0;
  virtual void launch_graph(Handle graph, Handle stream) = 0;

 private:
  friend class Stream;
  friend class Event;
  size_t stream_count_ = 0;
  Clock finished_;  // what the host has waited for
};

}  // namespace turbo
