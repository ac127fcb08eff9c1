#include "fakes/nccl.h"

#include <mutex>
#include <thread>

#include "turbo/core/error.h"
#include "turbo/core/host_device.h"
#include "turbo/ops/host_transport.h"

using namespace turbo;
using Fault = test::FakeNccl::Fault;

#define EXPORT extern "C" __attribute__((visibility("default")))

extern "C" {
__attribute__((visibility("default"))) test::FakeNccl fake_nccl;
}

namespace {

constexpr int kSuccess = 0, kSystemError = 2;

// One container of two empty images: machine code for sm_75, and PTX for sm_120.
__attribute__((section(".nv_fatbin"), used)) const uint32_t kKernels[] = {
    0xba55ed50, 16 << 16 | 1, 64, 0, /**/ 2, 32, 0, 0, 0, 0, 0, 75, /**/ 1, 32, 0, 0, 0, 0, 0, 120};

struct World {
  std::unique_ptr<Transport> transport;
  std::atomic<int> open{0}, calls_running{0};
};

struct Comm {
  std::shared_ptr<World> world;
  int rank, ranks;
};

struct UniqueId {
  char bytes[128];
};

std::mutex forming_mutex;
std::shared_ptr<World> forming;
thread_local Comm* receiver = nullptr;
thread_local Collective receiving;

int run(const Comm& comm, const Collective& collective) {
  const std::shared_ptr<World> world = comm.world;
  HostDevice device;
  Stream stream(device, "fake");
  ++world->calls_running;
  try {
    world->transport->launch(comm.rank, collective, stream);
  } catch (const DeviceError&) {
    // Aborted. NCCL too reports success, and leaves garbage.
  }
  --world->calls_running;
  return kSuccess;
}

Tensor bytes_at(const void* data, size_t count) { return Tensor::host(data, DType::u8, 1, count); }

}  // namespace

EXPORT int ncclGetVersion(int* version) {
  *version = fake_nccl.version;
  return kSuccess;
}
EXPORT const char* ncclGetErrorString(int) { return "unhandled system error"; }
EXPORT const char* ncclGetLastError(void*) { return fake_nccl.last_error; }

EXPORT int ncclGetUniqueId(UniqueId*) {
  const std::lock_guard lock(forming_mutex);
  forming = std::make_shared<World>();
  return kSuccess;
}

EXPORT int ncclCommInitRank(Comm** comm, int ranks, UniqueId, int rank) {
  if (fake_nccl.fault == Fault::join_fails) return kSystemError;
  while (fake_nccl.fault == Fault::join_stalls) std::this_thread::sleep_for(std::chrono::milliseconds(5));
  const std::lock_guard lock(forming_mutex);
  if (forming->open++ == 0) forming->transport = make_host_transport(ranks);
  *comm = new Comm{forming, rank, ranks};
  ++fake_nccl.live;
  return kSuccess;
}

EXPORT int ncclCommGetAsyncError(Comm*, int* error) {
  *error = fake_nccl.fault == Fault::background_error ? kSystemError : kSuccess;
  return kSuccess;
}

EXPORT int ncclCommDestroy(Comm* comm) {
  if (--comm->world->open == 0 && comm->world->calls_running > 0) fake_nccl.freed_in_use = true;
  delete comm;
  --fake_nccl.live;
  return kSuccess;
}

EXPORT int ncclCommAbort(Comm* comm) {
  comm->world->transport->abort();
  ++fake_nccl.aborted;
  return ncclCommDestroy(comm);
}

EXPORT int ncclAllReduce(const void*, void* values, size_t count, int type, int, Comm* comm, void*) {
  const Fault fault = comm->rank == 1 ? fake_nccl.fault.load() : Fault::none;
  if (fault == Fault::lost_call) return kSuccess;
  if (fault == Fault::call_fails) return kSystemError;
  const Tensor tensor = Tensor::host(values, type == 6 ? DType::f16 : DType::f32, 1, count);
  run(*comm, {Collective::Kind::all_reduce, tensor, {}});
  if (fault == Fault::wrong_sum && count > 100000) tensor.as<uint16_t>()[count - 1] = 0;
  return kSuccess;
}

EXPORT int ncclBroadcast(const void*, void* values, size_t count, int, int, Comm* comm, void*) {
  return run(*comm, {Collective::Kind::broadcast, bytes_at(values, count), {}});
}

// Sends and receives are understood only as a gather to rank 0.
EXPORT int ncclSend(const void* values, size_t count, int, int, Comm* comm, void*) {
  return run(*comm, {Collective::Kind::gather, bytes_at(values, count), {}});
}
EXPORT int ncclGroupStart() { return kSuccess; }
EXPORT int ncclRecv(char* place, size_t count, int, int peer, Comm* comm, void*) {
  receiver = comm;
  const char* all = place - peer * count;
  receiving = {Collective::Kind::gather, bytes_at(all, count), bytes_at(all, comm->ranks * count)};
  return kSuccess;
}
EXPORT int ncclGroupEnd() { return run(*receiver, receiving); }
