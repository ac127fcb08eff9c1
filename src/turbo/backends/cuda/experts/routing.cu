#include "turbo/backends/cuda/experts/routing.cuh"
#include "turbo/backends/cuda/reduce.cuh"

namespace turbo::cuda {
namespace {

constexpr int kThreads = 256;

struct Router {
  const float* scores;
  int64_t stride;
  int experts, chosen;
  bool normalize;
  int tile_slots;
  Routing routing;
  int* counter;
};

// An expert's place is the number that come before it. Keys are integers, and the index breaks their ties, so each
// place falls to exactly one expert, whatever the scores hold. Each choice goes to take(place, expert, weight).
template <class Take>
__device__ void choose(const Router& router, int token, Take take) {
  __shared__ uint32_t keys[kMaxExperts];
  __shared__ int ranked[kMaxExperts];
  for (int expert = threadIdx.x; expert < router.experts; expert += kThreads) {
    keys[expert] = key_of(router.scores[token * router.stride + expert]);
  }
  __syncthreads();
  for (int expert = threadIdx.x; expert < router.experts; expert += kThreads) {
    const uint32_t key = keys[expert];
    int place = 0;
#pragma unroll 8
    for (int other = 0; other < router.experts; ++other)
      place += other < expert ? keys[other] >= key : keys[other] > key;
    ranked[place] = expert;
  }
  __syncthreads();

  const auto score = [&](int place) { return value_of(keys[ranked[place]]); };
  const float best = score(0);
  float total = 0;
  for (int place = threadIdx.x; place < router.experts; place += kThreads) {
    const bool counts = place < router.chosen || !router.normalize;
    total += !isfinite(score(place)) ? NAN : counts ? expf(score(place) - best) : 0;
  }
  total = block_reduce<kThreads>(total, [](float a, float b) { return a + b; });
  for (int place = threadIdx.x; place < router.chosen; place += kThreads) {
    take(place, ranked[place], expf(score(place) - best) / total);
  }
}

// One block goes through all the choices, so it keeps several loads in flight: visit(index, expert).
template <class Visit>
__device__ void for_each_choice(const ExpertChoice* choices, int count, Visit visit) {
  constexpr int kAtOnce = 16;
  for (int first = threadIdx.x; first < count; first += kAtOnce * kThreads) {
    int experts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      experts[i] = first + i * kThreads < count ? __ldcg(&choices[first + i * kThreads].slot) : -1;
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (experts[i] >= 0) visit(first + i * kThreads, experts[i]);
    }
  }
}

// Slots and tiles are handed out in whatever order the threads ask. No result depends on where a token lands.
__device__ void sort_choices(const Router& router, int slots) {
  __shared__ int next_slot[kMaxExperts];  // at first, each expert's count
  __shared__ int slots_taken, tiles_taken;
  const Routing& routing = router.routing;
  for (int expert = threadIdx.x; expert < router.experts; expert += kThreads) next_slot[expert] = 0;
  if (threadIdx.x == 0) slots_taken = tiles_taken = 0;
  __syncthreads();
  for_each_choice(routing.choices, slots, [](int, int expert) { atomicAdd(&next_slot[expert], 1); });
  __syncthreads();
  for (int expert = threadIdx.x; expert < router.experts; expert += kThreads) {
    const int count = next_slot[expert];
    if (count == 0) continue;
    const int first = next_slot[expert] = atomicAdd(&slots_taken, count);
    ExpertTile* tile = routing.tiles + atomicAdd(&tiles_taken, ceil_div(count, router.tile_slots));
    for (int done = 0; done < count; done += router.tile_slots) {
      *tile++ = {expert, first + done, min(router.tile_slots, count - done)};
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) *routing.tile_count = tiles_taken;
  for_each_choice(routing.choices, slots, [&](int index, int expert) {
    const int slot = atomicAdd(&next_slot[expert], 1);
    routing.choices[index].slot = slot;
    routing.slot_tokens[slot] = index / router.chosen;
  });
}

// A block for each token, of which the last to finish sorts the choices of all.
__global__ void __launch_bounds__(kThreads) route(const Router router) {
  const Routing& routing = router.routing;
  await_inputs();
  if (gridDim.x == 1) {
    // A lone token's choices are all different, so each is a slot and a tile as it stands.
    if (threadIdx.x == 0) *routing.tile_count = router.chosen;
    return choose(router, 0, [&](int place, int expert, float weight) {
      routing.choices[place] = {place, weight};
      routing.slot_tokens[place] = 0;
      routing.tiles[place] = {expert, place, 1};
    });
  }
  choose(router, blockIdx.x, [&](int place, int expert, float weight) {
    routing.choices[blockIdx.x * router.chosen + place] = {expert, weight};
  });
  if (arrives_last(router.counter, gridDim.x)) sort_choices(router, gridDim.x * router.chosen);
}

// A warp for each slot, whose row has `chunks` of 16 bytes.
__global__ void __launch_bounds__(kThreads)
    gather(const uint4* x, const int* slot_tokens, int slots, int chunks, uint4* out) {
  await_inputs();
  const int slot = (blockIdx.x * kThreads + threadIdx.x) / kWarp;
  if (slot >= slots) return;
  x += int64_t{slot_tokens[slot]} * chunks;
  out += int64_t{slot} * chunks;
  constexpr int kAtOnce = 8;
  for (int first = threadIdx.x % kWarp; first < chunks; first += kAtOnce * kWarp) {
    uint4 held[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) held[i] = x[min(first + i * kWarp, chunks - 1)];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * kWarp < chunks) out[first + i * kWarp] = held[i];
    }
  }
}

// The grid is [tokens, runs of columns].
__global__ void __launch_bounds__(kThreads) mix(const Mixture mixture) {
  await_inputs();
  const int column = (blockIdx.y * kThreads + threadIdx.x) * 4;
  if (column < mixture.hidden) mixture.store(blockIdx.x, column);
}

}  // namespace

void launch_routing(const MixExperts& op, const Routing& routing, int tile_slots, const Launcher& launcher) {
  const int experts = static_cast<int>(op.scores.columns);
  launcher.early("route", route, op.x.rows, kThreads, 0,
                 Router{op.scores.as<float>(), op.scores.stride, experts, op.chosen, op.normalize, tile_slots, routing,
                        launcher.counters});
}

void launch_gather(const Tensor& x, const Routing& routing, const Tensor& out, const Launcher& launcher) {
  launcher.early("gather", gather, ceil_div(out.rows, kThreads / kWarp), kThreads, 0, x.as<uint4>(),
                 routing.slot_tokens, static_cast<int>(out.rows), static_cast<int>(x.columns / 8), out.as<uint4>());
}

void launch_mixture(const Mixture& mixture, const Launcher& launcher) {
  launcher.early("mix", mix, dim3(mixture.tokens, ceil_div(mixture.hidden, 4 * kThreads)), kThreads, 0, mixture);
}

void load_routing_kernels() {
  load_kernel(route);
  load_kernel(gather);
  load_kernel(mix);
}

}  // namespace turbo::cuda
