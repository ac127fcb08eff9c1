#include "turbo/backends/nccl/library.h"

#include <dlfcn.h>
#include <sys/stat.h>

#include <cstdlib>

#include "turbo/core/error.h"

namespace turbo::nccl {
namespace {

constexpr char kFile[] = "libnccl.so.2";
constexpr char kInstall[] =
    "Install it with `pip install \".[nccl]\"` in turbo's source folder, or set TURBO_NCCL to the path of libnccl.so.2";
constexpr int kOldestVersion = 21800;

std::string file_in(const std::string& place) {
  for (const std::string& path : {place, concat(place, "/", kFile), concat(place, "/lib/", kFile)}) {
    struct stat status;
    if (stat(path.c_str(), &status) == 0 && S_ISREG(status.st_mode)) return path[0] == '/' ? path : "./" + path;
  }
  return "";
}

std::string choose_file(const std::vector<std::string>& places) {
  if (const char* chosen = std::getenv("TURBO_NCCL"); chosen && *chosen) {
    const std::string file = file_in(chosen);
    require<DeviceError>(!file.empty(), "there is no NCCL at TURBO_NCCL=", chosen, ". ", kInstall);
    return file;
  }
  for (const std::string& place : places) {
    if (const std::string file = file_in(place); !file.empty()) return file;
  }
  return kFile;
}

}  // namespace

std::string Library::name() const {
  const int major = version < 10000 ? 1000 : 10000;  // before 2.9 the minor version had one digit
  return concat("NCCL ", version / major, ".", version % major / 100, ".", version % 100);
}

void Library::check(Result result, const char* doing) const {
  if (result == Result::success) return;
  std::string detail = GetLastError(nullptr);
  detail.erase(detail.find_last_not_of(".\n") + 1);
  fail<DeviceError>(name(), " failed in ", doing, ": ", GetErrorString(result), detail.empty() ? "" : ": ", detail);
}

Library open_library(const std::vector<std::string>& places) {
  const std::string file = choose_file(places);
  void* handle = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  if (!handle) fail<DeviceError>("several cards need NCCL, which cannot be opened (", dlerror(), "). ", kInstall);
  const auto bind = [&](auto& function, const char* name) {
    function = reinterpret_cast<std::decay_t<decltype(function)>>(dlsym(handle, name));
    require<DeviceError>(function != nullptr, file, " is not NCCL: it has no ", name, ". ", kInstall);
  };

  Library library{};
  Result (*get_version)(int*) = nullptr;
  bind(get_version, "ncclGetVersion");
  get_version(&library.version);
  Dl_info loaded;
  library.path = dladdr(reinterpret_cast<void*>(get_version), &loaded) ? loaded.dli_fname : file;
  require<DeviceError>(library.version >= kOldestVersion, library.path, " is ", library.name(),
                       ", and turbo needs 2.18 or later. ", kInstall);

  bind(library.GetErrorString, "ncclGetErrorString");
  bind(library.GetLastError, "ncclGetLastError");
  bind(library.GetUniqueId, "ncclGetUniqueId");
  bind(library.CommInitRank, "ncclCommInitRank");
  bind(library.CommGetAsyncError, "ncclCommGetAsyncError");
  bind(library.CommDestroy, "ncclCommDestroy");
  bind(library.CommAbort, "ncclCommAbort");
  bind(library.GroupStart, "ncclGroupStart");
  bind(library.GroupEnd, "ncclGroupEnd");
  bind(library.AllReduce, "ncclAllReduce");
  bind(library.Broadcast, "ncclBroadcast");
  bind(library.Send, "ncclSend");
  bind(library.Recv, "ncclRecv");
  return library;
}

}  // namespace turbo::nccl
