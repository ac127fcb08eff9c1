#include "turbo/core/host_device.h"

#include <sys/mman.h>

#include <cstring>

#include "turbo/core/error.h"

namespace turbo {

void* HostDevice::allocate(Memory, int64_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require<OutOfMemoryError>(data != MAP_FAILED, "the system refused ", format_bytes(bytes), " of host memory");
  madvise(data, bytes, MADV_HUGEPAGE);  // a hint: streaming weights is faster with fewer TLB misses
  return data;
}

void HostDevice::release(Memory, void* data, int64_t bytes) noexcept { munmap(data, bytes); }

void HostDevice::copy(void* target, const void* source, int64_t bytes, Handle) { std::memcpy(target, source, bytes); }

void HostDevice::fill(void* target, uint8_t byte, int64_t bytes, Handle) { std::memset(target, byte, bytes); }

Device::Handle HostDevice::capture_graph(Handle, const std::function<void()>&) { fail("the host has no graphs"); }

}  // namespace turbo
