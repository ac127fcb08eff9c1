// Streams and events. They keep vector clocks, from which the allocator tells whether two uses are ordered.
#pragma once

#include <string>

#include "turbo/core/device.h"

namespace turbo {

class Event {
 public:
  explicit Event(Device& device) : device_(device), handle_(device.create_event()) {}
  ~Event() { device_.destroy_event(handle_); }
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;

  // Blocks until the work before the last record has finished.
  void synchronize();

 private:
  friend class Stream;
  Device& device_;
  Device::Handle handle_;
  Clock clock_;
};

// A place in a stream's order. It outlives the stream.
struct Moment {
  size_t stream = 0;
  uint64_t tick = 0;
  std::string stream_name;
};

class Stream {
 public:
  Stream(Device& device, std::string name);
  ~Stream();  // waits for its work
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  void record(Event& event);
  void wait(const Event& event);
  void synchronize();

  // The moment of the operation that is about to be enqueued.
  Moment tick();
  // Whether what is enqueued from now on runs after `moment`.
  bool follows(const Moment& moment) const;
  // Whether the host has waited for `moment`.
  static bool finished(const Device& device, const Moment& moment);

  Device& device() const { return device_; }
  Device::Handle handle() const { return handle_; }
  const std::string& name() const { return name_; }

 private:
  Device& device_;
  std::string name_;
  Device::Handle handle_;
  size_t index_;
  Clock clock_;
};

}  // namespace turbo
