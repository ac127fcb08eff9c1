#pragma once

#include <string>

#include "turbo/core/device.h"

namespace turbo::cuda {

// One card, through the CUDA runtime.
class CudaDevice final : public Device {
 public:
  explicit CudaDevice(int ordinal);

  const std::string& name() const { return name_; }
  int multiprocessors() const { return multiprocessors_; }
  int64_t free_bytes() const;

  void bind_thread() override;

  void* allocate(Memory memory, int64_t bytes) override;
  void release(Memory memory, void* data, int64_t bytes) noexcept override;
  void copy(void* target, const void* source, int64_t bytes, Handle stream) override;
  void fill(void* target, uint8_t byte, int64_t bytes, Handle stream) override;

  Handle create_stream() override;
  void destroy_stream(Handle stream) noexcept override;
  void synchronize_stream(Handle stream) override;

  Handle create_event() override;
  void destroy_event(Handle event) noexcept override;
  void record_event(Handle event, Handle stream) override;
  void wait_event(Handle event, Handle stream) override;
  void synchronize_event(Handle event) override;

  Handle capture_graph(Handle stream, const std::function<void()>& enqueue) override;
  void destroy_graph(Handle graph) noexcept override;
  void launch_graph(Handle graph, Handle stream) override;

 private:
  int ordinal_;
  std::string name_;
  int multiprocessors_ = 0;
};

}  // namespace turbo::cuda
