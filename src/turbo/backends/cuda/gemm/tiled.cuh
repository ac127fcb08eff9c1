// The loop for up to a few hundred tokens. Weights still go straight to registers, where they are dequantised once
// for all of a block's tokens. Activations pass through shared memory in fragment order, so that warps share them.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "turbo/backends/cuda/gemm/product.cuh"

namespace turbo::cuda {

// Carries a warp's `Count` fragments of x from global to shared memory behind other work: `start` with each lane's
// chunk, and `finish` before the barrier. A fragment holds each lane's chunk in turn.
template <int Count>
struct FragmentCopy {
#if TURBO_CUDA_ARCH >= 80
  __device__ void start(int, uint4* fragment, const uint4* chunk, int lane) {
    __pipeline_memcpy_async(fragment + lane, chunk, sizeof(uint4));
  }
  __device__ void finish(uint4*, int, int) {
    __pipeline_commit();
    __pipeline_wait_prior(0);
  }
#else
  uint4 held[Count];
  __device__ void start(int i, uint4*, const uint4* chunk, int) { held[i] = __ldg(chunk); }
  __device__ void finish(uint4* first_fragment, int stride, int lane) {
#pragma unroll
    for (int i = 0; i < Count; ++i) first_fragment[i * stride + lane] = held[i];
  }
#endif
};

// A warp takes one tile of rows and TokenTiles tiles of tokens. A team is RowWarps warps that work on one strip of
// columns, and a block has `Teams` of them, which take strips in turn.
template <class Format, int TokenTiles, int StripTiles, int RowWarps, int Teams, int MinBlocks, class P = Product>
struct Tiled {
  static constexpr int kRows = RowWarps * MmaTile::kRows, kTokens = TokenTiles * MmaTile::kColumns;
  static constexpr int kStripColumns = StripTiles * MmaTile::kDepth;
  static constexpr int kMaxThreads = RowWarps * Teams * kWarp, kMinBlocks = MinBlocks, kTeams = Teams;
  using Block = BlockTile<kRows, kTokens, P>;

  // Shared memory: [2][Teams][StripTiles][TokenTiles] fragments of x, and afterwards kPassTokens' sums at a time.
  static constexpr int kFragments = StripTiles * TokenTiles, kStageChunks = Teams * kFragments * kWarp;
  static constexpr int kPassTiles = 4, kPassTokens = kPassTiles * MmaTile::kColumns;
  static constexpr int kSharedBytes = std::max(2 * kStageChunks * 16, (Teams * kPassTokens) * Block::kPitch * 4);
  static_assert(TokenTiles % RowWarps == 0 && TokenTiles % kPassTiles == 0 && !Format::kSpreadPairs);
  using Strip = typename Format::template Strip<StripTiles>;

  __device__ static void multiply(const Strip& weights, const uint4* x, int lane, MmaTile::Sums (&sums)[TokenTiles]) {
#pragma unroll
    for (int tile = 0; tile < StripTiles; ++tile) {
      uint4 a[MmaTile::kAChunks], b[MmaTile::kBChunks];
      weights.template unpack<true>(tile, a);
#pragma unroll
      for (int t = 0; t < TokenTiles; ++t) {
        const uint4* fragment = x + (tile * TokenTiles + t) * kWarp;
#pragma unroll
        for (int i = 0; i < MmaTile::kBChunks; ++i) b[i] = fragment[MmaTile::b_source(lane, i)];
        MmaTile::multiply(sums[t], a, b);
      }
    }
  }

  __device__ static void run(const P& p, float* shared) {
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp % RowWarps;
    // The shuffle tells the compiler that a warp's lanes agree.
    const int team = Teams == 1 ? 0 : __shfl_sync(kAllLanes, threadIdx.x / kWarp / RowWarps, 0);
    const int strips = p.matrix.padded_columns / kStripColumns;
    const int begin = Block::first_strip(strips, P::split()), end = Block::first_strip(strips, P::split() + 1);

    Strip weights[2];
    const char* row_tile = p.matrix.row_tile(P::row_block() * RowWarps + warp);
    const auto load_weights = [&](int stage, int index) {
      if (index < end) weights[stage].load(p.matrix, row_tile, index, lane);
    };

    // A warp copies every RowWarps-th fragment of its team's.
    uint4* const stages = reinterpret_cast<uint4*>(shared) + team * kFragments * kWarp;
    constexpr int kCopies = kFragments / RowWarps, kCopyStride = RowWarps * kWarp;
    FragmentCopy<kCopies> copy;
    const auto start_x = [&](int stage, int index) {
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        const int tile = i * RowWarps / TokenTiles, t = i * RowWarps % TokenTiles + warp;
        const half* row = p.x_row(Block::first_token() + t * MmaTile::kColumns + MmaTile::b_column(lane));
        const int column = index * kStripColumns + tile * MmaTile::kDepth + MmaTile::b_share(lane) * 8;
        copy.start(i, stages + stage * kStageChunks + warp * kWarp + i * kCopyStride, p.x_chunk(row, column), lane);
      }
    };
    const auto finish_x = [&](int stage) {
      copy.finish(stages + stage * kStageChunks + warp * kWarp, kCopyStride, lane);
    };

    load_weights(0, begin + team);
    Block::prefetch_row_terms(p);
    await_inputs();
    start_x(0, begin + team);
    finish_x(0);
    load_weights(1, begin + team + Teams);
    __syncthreads();
    MmaTile::Sums sums[TokenTiles] = {};
    for (int first = begin; first < end; first += 2 * Teams) {
#pragma unroll
      for (int stage = 0; stage < 2; ++stage) {
        const int index = first + stage * Teams + team;
        start_x(1 - stage, index + Teams);
        if (index < end) multiply(weights[stage], stages + stage * kStageChunks, lane, sums);
        finish_x(1 - stage);
        load_weights(stage, index + 2 * Teams);
        __syncthreads();
      }
    }

#pragma unroll
    for (int pass = 0; pass < TokenTiles / kPassTiles; ++pass) {
      if (pass > 0) __syncthreads();
#pragma unroll
      for (int t = 0; t < kPassTiles; ++t) {
        Block::stage(shared, team * kPassTokens + t * MmaTile::kColumns, warp * MmaTile::kRows,
                     sums[pass * kPassTiles + t], lane);
      }
      __syncthreads();
      Block::drain(p, shared, Teams, pass * kPassTokens, kPassTokens);
    }
    Block::merge_splits(p);
  }
};

}  // namespace turbo::cuda
