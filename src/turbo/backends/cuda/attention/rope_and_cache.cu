// RopeAndCache as a kernel of its own, for prompts. A team takes several heads of one token, which share their angles.
#include "turbo/backends/cuda/attention/phases.cuh"
#include "turbo/backends/cuda/attention/rope.cuh"
#include "turbo/backends/cuda/attention/tuning.cuh"

namespace turbo::cuda::attention {
namespace {

// The grid is [heads, a block's worth at a time][tokens], and a block is one warp.
template <int kDim, int kBits>
__global__ void __launch_bounds__(kWarp)
    rope_and_cache(const Rope<kDim, kBits> rope, const Heads queries, int first_token, int block_heads) {
  constexpr int kLanes = Rope<kDim, kBits>::kLanes, kTeams = kWarp / kLanes;
  __shared__ RopeExchange exchange;
  const int token = first_token + blockIdx.x, team = threadIdx.x / kLanes;
  const int first = blockIdx.y * block_heads, end = min(first + block_heads, rope.heads + 2 * rope.kv_heads);
  // Teams past the end repeat the last head, so that the warp stays whole.
  const auto head_at = [&](int head) { return Head{token, min(head + team, end - 1)}; };
  const int cache_row = rope.cache_row(token);
  await_inputs();

  Chunk input = rope.load(head_at(first)), next = rope.load(head_at(first + kTeams));
  const auto turn = rope.turn(token);
#pragma unroll 1
  for (int head = first; head < end; head += kTeams) {
    const Chunk later = rope.load(head_at(head + 2 * kTeams));
    const Head own = head_at(head);
    const Chunk query = rope.apply(own.index, input, rope.norm(own.index), turn, cache_row, exchange);
    if (own.index < rope.heads) queries[own][rope.chunk()] = cache_row == kPadding ? Chunk{} : query;
    input = next;
    next = later;
  }
}

}  // namespace

void launch_rope(const RopeAndCache& op, int first_token, const Launcher& launcher) {
  with_layout(op.cache, [&](auto dim, auto bits) {
    const int tokens = op.qkv.rows - first_token, heads = op.heads + 2 * op.cache.kv_heads;
    const int teams = kWarp * kChunkDims / dim,
              blocks_per_token = ceil_div(kRopeBlocks * launcher.multiprocessors, tokens);
    const int block_heads = round_up(ceil_div(heads, blocks_per_token), teams);
    launcher.early("RoPE and the cache write", rope_and_cache<dim, bits>, dim3(tokens, ceil_div(heads, block_heads)),
                   kWarp, 0, Rope<dim, bits>(op), Heads(op.queries, dim), first_token, block_heads);
  });
}

void load_rope_kernels() {
  for_each_layout([](auto dim, auto bits) { load_kernel(rope_and_cache<dim, bits>); });
}

}  // namespace turbo::cuda::attention
