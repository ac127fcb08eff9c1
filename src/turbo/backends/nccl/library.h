// NCCL, opened at run time. The little of nccl.h that turbo needs is written out here, so that building needs no NCCL.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "turbo/core/device.h"

namespace turbo::nccl {

using Comm = void*;
enum class Result : int { success = 0 };
enum class Type : int { uint8 = 1, float16 = 6, float32 = 7 };
enum class Reduction : int { sum = 0 };
struct UniqueId {
  char bytes[128];
};

// torch's CUDA 13 build of NCCL installs over the same file, while pip believes that this one is still there.
inline constexpr char kReinstall[] = "`pip install --force-reinstall --no-deps nvidia-nccl-cu12`";

// The library is never closed, so these stay valid.
struct Library {
  std::string path;
  int version = 0;  // 22703 for 2.27.3

  std::string name() const;  // "NCCL 2.27.3"
  // Throws DeviceError with NCCL's own account of the failure.
  void check(Result result, const char* doing) const;

  const char* (*GetErrorString)(Result);
  const char* (*GetLastError)(Comm);
  Result (*GetUniqueId)(UniqueId*);
  Result (*CommInitRank)(Comm*, int ranks, UniqueId, int rank);
  Result (*CommGetAsyncError)(Comm, Result*);
  Result (*CommDestroy)(Comm);
  Result (*CommAbort)(Comm);
  Result (*GroupStart)();
  Result (*GroupEnd)();
  Result (*AllReduce)(const void* from, void* to, size_t count, Type, Reduction, Comm, Device::Handle stream);
  Result (*Broadcast)(const void* from, void* to, size_t count, Type, int root, Comm, Device::Handle stream);
  Result (*Send)(const void* from, size_t count, Type, int peer, Comm, Device::Handle stream);
  Result (*Recv)(void* to, size_t count, Type, int peer, Comm, Device::Handle stream);
};

// Opens TURBO_NCCL, or else the first of `places` that has the library, or else the one that the loader finds.
// A place is the file, its folder, or the folder above `lib`. Throws DeviceError with the remedy.
Library open_library(const std::vector<std::string>& places);

}  // namespace turbo::nccl
