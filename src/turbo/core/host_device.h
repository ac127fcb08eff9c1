#pragma once

#include "turbo/core/device.h"

namespace turbo {

// The device of the reference and CPU back ends. Work is done as it is enqueued, so there is nothing to wait for,
// and no graphs. Its memory costs nothing until it is touched.
class HostDevice : public Device {
 public:
  void bind_thread() override {}

  void* allocate(Memory memory, int64_t bytes) override;
  void release(Memory memory, void* data, int64_t bytes) noexcept override;
  void copy(void* target, const void* source, int64_t bytes, Handle stream) override;
  void fill(void* target, uint8_t byte, int64_t bytes, Handle stream) override;

  Handle create_stream() override { return nullptr; }
  void destroy_stream(Handle) noexcept override {}
  void synchronize_stream(Handle) override {}

  Handle create_event() override { return nullptr; }
  void destroy_event(Handle) noexcept override {}
  void record_event(Handle, Handle) override {}
  void wait_event(Handle, Handle) override {}
  void synchronize_event(Handle) override {}

  Handle capture_graph(Handle stream, const std::function<void()>& enqueue) override;
  void destroy_graph(Handle) noexcept override {}
  void launch_graph(Handle, Handle) override {}
};

}  // namespace turbo
