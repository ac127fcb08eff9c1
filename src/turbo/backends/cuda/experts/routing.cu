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
// place falls to exactly one expert, whatever the scores hold.
__device__ void choose(const Router& router, int token) {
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
    router.routing.choices[token * router.chosen + place] = {ranked[place], expf(score(place) - best) / total};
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
  for (int i = threadIdx.x; i < slots; i += kThreads) atomicAdd(&next_slot[__ldcg(&routing.choices[i].slot)], 1);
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
  for (int i = threadIdx.x; i < slots; i += kThreads) {
    const int slot = atomicAdd(&next_slot[__ldcg(&routing.choices[i].slot)], 1);
    routing.choices[i].slot = slot;
    routing.slot_tokens[slot] = i / router.chosen;
  }
}

// A block for each token, of which the last to finish sorts the choices of all.
__global__ void __launch_bounds__(kThreads) route(const Router router) {
  choose(router, blockIdx.x);
  // A lone block needs only the first barrier of the sort.
  if (gridDim.x == 1 || arrives_last(router.counter, gridDim.x)) sort_choices(router, gridDim.x * router.chosen);
}

// The grid is [tokens, runs of columns].
__global__ void __launch_bounds__(kThreads) mix(const Mixture mixture) {
  const int column = (blockIdx.y * kThreads + threadIdx.x) * 4;
  if (column < mixture.hidden) mixture.store(blockIdx.x, column);
}

}  // namespace

void launch_routing(const MixExperts& op, const Routing& routing, int tile_slots, const Launcher& launcher) {
  const int experts = static_cast<int>(op.scores.columns);
  launcher("route", route, op.x.rows, kThreads, 0,
           Router{op.scores.as<float>(), op.scores.stride, experts, op.chosen, op.normalize, tile_slots, routing,
                  launcher.counters});
}

void launch_mixture(const Mixture& mixture, const Launcher& launcher) {
  launcher("mix", mix, dim3(mixture.tokens, ceil_div(mixture.hidden, 4 * kThreads)), kThreads, 0, mixture);
}

void load_routing_kernels() {
  load_kernel(route);
  load_kernel(mix);
}

}  // namespace turbo::cuda
