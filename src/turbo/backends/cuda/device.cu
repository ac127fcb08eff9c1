#include "turbo/backends/cuda/device.h"

#include "turbo/backends/cuda/status.h"

namespace turbo::cuda {
namespace {

cudaStream_t as_stream(Device::Handle handle) { return static_cast<cudaStream_t>(handle); }
cudaEvent_t as_event(Device::Handle handle) { return static_cast<cudaEvent_t>(handle); }

// Cleaning up fails only after a fault, which has been reported by then.
void discard(cudaError_t status) {
  if (status != cudaSuccess) cudaGetLastError();
}

}  // namespace

CudaDevice::CudaDevice(int ordinal) : ordinal_(ordinal) {
  cudaDeviceProp properties;
  check(cudaGetDeviceProperties(&properties, ordinal), "describing card ", ordinal);
  name_ = properties.name;
  multiprocessors_ = properties.multiProcessorCount;
  bind_thread();
}

int64_t CudaDevice::free_bytes() const {
  size_t free = 0, total = 0;
  check(cudaMemGetInfo(&free, &total), "asking for the free memory of ", name_);
  return static_cast<int64_t>(free);
}

void CudaDevice::bind_thread() { check(cudaSetDevice(ordinal_), "making a context on card ", ordinal_, ", ", name_); }

void* CudaDevice::allocate(Memory memory, int64_t bytes) {
  void* data = nullptr;
  if (memory == Memory::pinned) {
    check(cudaMallocHost(&data, bytes), "pinning ", format_bytes(bytes), " of host memory");
  } else if (const cudaError_t status = cudaMalloc(&data, bytes); status != cudaSuccess) {
    check(status, "allocating ", format_bytes(bytes), " on ", name_, ", which has ", format_bytes(free_bytes()),
          " free");
  }
  return data;
}

void CudaDevice::release(Memory memory, void* data, int64_t) noexcept {
  discard(memory == Memory::pinned ? cudaFreeHost(data) : cudaFree(data));
}

void CudaDevice::copy(void* target, const void* source, int64_t bytes, Handle stream) {
  check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, as_stream(stream)), "copying ", bytes, " bytes");
}

void CudaDevice::fill(void* target, uint8_t byte, int64_t bytes, Handle stream) {
  check(cudaMemsetAsync(target, byte, bytes, as_stream(stream)), "filling ", bytes, " bytes");
}

Device::Handle CudaDevice::create_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return stream;
}

void CudaDevice::destroy_stream(Handle stream) noexcept { discard(cudaStreamDestroy(as_stream(stream))); }

void CudaDevice::synchronize_stream(Handle stream) {
  check(cudaStreamSynchronize(as_stream(stream)), "running a stream's work on ", name_);
}

Device::Handle CudaDevice::create_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
  return event;
}

void CudaDevice::destroy_event(Handle event) noexcept { discard(cudaEventDestroy(as_event(event))); }

void CudaDevice::record_event(Handle event, Handle stream) {
  check(cudaEventRecord(as_event(event), as_stream(stream)), "recording an event");
}

void CudaDevice::wait_event(Handle event, Handle stream) {
  check(cudaStreamWaitEvent(as_stream(stream), as_event(event), 0), "ordering a stream after an event");
}

void CudaDevice::synchronize_event(Handle event) {
  check(cudaEventSynchronize(as_event(event)), "running a step on ", name_);
}

Device::Handle CudaDevice::capture_graph(Handle stream, const std::function<void()>& enqueue) {
  // Thread-local mode leaves other threads, and other engines, free to call CUDA meanwhile.
  check(cudaStreamBeginCapture(as_stream(stream), cudaStreamCaptureModeThreadLocal), "starting to capture a graph");
  cudaGraph_t graph = nullptr;
  try {
    enqueue();
  } catch (...) {
    discard(cudaStreamEndCapture(as_stream(stream), &graph));
    if (graph) discard(cudaGraphDestroy(graph));
    throw;
  }
  check(cudaStreamEndCapture(as_stream(stream), &graph), "capturing a graph");
  cudaGraphExec_t executable = nullptr;
  cudaError_t status = cudaGraphInstantiate(&executable, graph, 0);
  discard(cudaGraphDestroy(graph));
  check(status, "instantiating a graph");
  // Otherwise its first launch would take the device memory.
  if (status = cudaGraphUpload(executable, as_stream(stream)); status != cudaSuccess) destroy_graph(executable);
  check(status, "uploading a graph");
  return executable;
}

void CudaDevice::destroy_graph(Handle graph) noexcept {
  discard(cudaGraphExecDestroy(static_cast<cudaGraphExec_t>(graph)));
}

void CudaDevice::launch_graph(Handle graph, Handle stream) {
  check(cudaGraphLaunch(static_cast<cudaGraphExec_t>(graph), as_stream(stream)), "launching a graph");
}

}  // namespace turbo::cuda
