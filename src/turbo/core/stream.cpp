#include "turbo/core/stream.h"

#include "turbo/core/error.h"

namespace turbo {

void Event::synchronize() {
  device_.synchronize_event(handle_);
  device_.finished_.join(clock_);
}

Stream::Stream(Device& device, std::string name)
    : device_(device), name_(std::move(name)), handle_(device.create_stream()), index_(device.stream_count_++) {}

Stream::~Stream() {
  try {
    synchronize();
  } catch (const Error&) {
    // The device has faulted, and runs nothing more.
  }
  device_.destroy_stream(handle_);
}

void Stream::record(Event& event) {
  require(&event.device_ == &device_, "stream '", name_, "' cannot record another device's event");
  device_.record_event(event.handle_, handle_);
  event.clock_ = clock_;
}

void Stream::wait(const Event& event) {
  require(&event.device_ == &device_, "stream '", name_, "' cannot wait for another device's event");
  device_.wait_event(event.handle_, handle_);
  clock_.join(event.clock_);
}

void Stream::synchronize() {
  device_.synchronize_stream(handle_);
  device_.finished_.join(clock_);
}

Moment Stream::tick() {
  clock_.advance(index_, clock_.at(index_) + 1);
  return {index_, clock_.at(index_), name_};
}

bool Stream::follows(const Moment& moment) const {
  return clock_.at(moment.stream) >= moment.tick || finished(device_, moment);
}

bool Stream::finished(const Device& device, const Moment& moment) {
  return device.finished_.at(moment.stream) >= moment.tick;
}

}  // namespace turbo
