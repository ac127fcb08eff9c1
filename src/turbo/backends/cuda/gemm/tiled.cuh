// The loop for up to a few hundred tokens. Weights still go straight to registers, where they are dequantised once
// for all of a block's tokens. Activations pass through shared memory in fragment order, so that warps share them.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "turbo/backends/cuda/gemm/product.cuh"

namespace turbo::cuda {

// Carries `Count` chunks a thread from global to shared memory, behind other work.
template <int Count>
struct ChunkCopy {
#if TURBO_CUDA_ARCH >= 80
  __device__ void start(int, uint4* target, const uint4* source) { __pipeline_memcpy_async(target, source, 16); }
  __device__ void finish(uint4*, int) {
    __pipeline_commit();
    __pipeline_wait_prior(0);
  }
#else
  uint4 held[Count];
  __device__ void start(int i, uint4*, const uint4* source) { held[i] = __ldg(source); }
  __device__ void finish(uint4* first_target, int stride) {
#pragma unroll
    for (int i = 0; i < Count; ++i) first_target[i * stride] = held[i];
  }
#endif
};

// A warp takes RowTiles x TokenTiles tiles. A team is RowWarps warps that work on one strip of columns, and a block
// has `Teams` of them, which take strips in turn.
template <class Format, int RowTiles, int TokenTiles, int StripTiles, int RowWarps, int Teams, int MinBlocks>
struct Tiled {
  static constexpr int kRows = RowWarps * RowTiles * MmaTile::kRows, kTokens = TokenTiles * MmaTile::kColumns;
  static constexpr int kStripColumns = StripTiles * MmaTile::kDepth;
  static constexpr int kMaxThreads = RowWarps * Teams * kWarp, kMinBlocks = MinBlocks, kTeams = Teams;
  using Block = BlockTile<kRows, kTokens>;

  // Shared memory: [2][Teams][StripTiles][TokenTiles] fragments of x, and afterwards some tokens' sums at a time.
  static constexpr int kFragments = StripTiles * TokenTiles, kCopies = kFragments / RowWarps;
  static constexpr int kStageChunks = Teams * kFragments * kWarp;
  static constexpr int kTileSumBytes = Teams * MmaTile::kColumns * Block::kPitch * 4;
  static constexpr int kPassTiles = std::min(TokenTiles, kTileSumBytes > 17 * 1024  ? 1
                                                         : kTileSumBytes > 9 * 1024 ? 2
                                                                                    : 4);
  static constexpr int kSharedBytes = std::max(2 * kStageChunks * 16, kPassTiles* kTileSumBytes);
  static_assert(kFragments % RowWarps == 0 && TokenTiles % kPassTiles == 0);

  using Strip = typename Format::template Strip<StripTiles>[RowTiles];
  using Sums = MmaTile::Sums[RowTiles][TokenTiles];

  __device__ static void multiply(const Strip& weights, const uint4* x, int lane, Sums& sums) {
#pragma unroll
    for (int tile = 0; tile < StripTiles; ++tile) {
      uint4 a[RowTiles][MmaTile::kAChunks];
#pragma unroll
      for (int r = 0; r < RowTiles; ++r) weights[r].template unpack<true>(tile, a[r]);
#pragma unroll
      for (int t = 0; t < TokenTiles; ++t) {
        uint4 b[MmaTile::kBChunks];
#pragma unroll
        for (int i = 0; i < MmaTile::kBChunks; ++i)
          b[i] = x[(tile * TokenTiles + t) * kWarp + MmaTile::b_source(lane, i)];
#pragma unroll
        for (int r = 0; r < RowTiles; ++r) MmaTile::multiply(sums[r][t], a[r], b);
      }
    }
  }

  __device__ static void run(const Product& p, float* shared) {
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp % RowWarps, team = threadIdx.x / kWarp / RowWarps;
    const int strips = p.matrix.padded_columns / kStripColumns;
    const int begin = Block::first_strip(strips, blockIdx.z), end = Block::first_strip(strips, blockIdx.z + 1);

    const char* row_tiles[RowTiles];
#pragma unroll
    for (int r = 0; r < RowTiles; ++r) row_tiles[r] = p.matrix.row_tile((blockIdx.y * RowWarps + warp) * RowTiles + r);
    const auto load_weights = [&](Strip& weights, int index) {
      if (index >= end) return;
#pragma unroll
      for (int r = 0; r < RowTiles; ++r) weights[r].load(p.matrix, row_tiles[r], index, lane);
    };

    uint4* const stages = reinterpret_cast<uint4*>(shared) + team * kFragments * kWarp;
    uint4* const own = stages + warp * kWarp + lane;
    ChunkCopy<kCopies> copy;
    const auto start_x = [&](int stage, int index) {
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        // Fragment i * RowWarps + warp, spelled so that the compiler sees which rows and columns repeat.
        constexpr bool kWide = TokenTiles >= RowWarps;
        const int t = kWide ? i * RowWarps % TokenTiles + warp : warp % TokenTiles;
        const int tile = i * RowWarps / TokenTiles + (kWide ? 0 : warp / TokenTiles);
        const half* row = p.x_row(Block::first_token() + t * MmaTile::kColumns + MmaTile::b_column(lane));
        const int column = index * kStripColumns + tile * MmaTile::kDepth + MmaTile::b_share(lane) * 8;
        copy.start(i, own + stage * kStageChunks + i * RowWarps * kWarp, p.x_chunk(row, column));
      }
    };
    const auto finish_x = [&](int stage) {
      copy.finish(own + stage * kStageChunks, RowWarps * kWarp);
      __syncthreads();
    };

    Strip weights[2];
    load_weights(weights[0], begin + team);
    start_x(0, begin + team);
    load_weights(weights[1], begin + team + Teams);
    Block::prefetch_row_terms(p);
    finish_x(0);
    Sums sums = {};
    for (int first = begin; first < end; first += 2 * Teams) {
#pragma unroll
      for (int stage = 0; stage < 2; ++stage) {
        const int index = first + stage * Teams + team;
        start_x(1 - stage, index + Teams);
        if (index < end) multiply(weights[stage], stages + stage * kStageChunks, lane, sums);
        load_weights(weights[stage], index + 2 * Teams);
        finish_x(1 - stage);
      }
    }

    constexpr int kPassTokens = kPassTiles * MmaTile::kColumns;
#pragma unroll
    for (int pass = 0; pass < TokenTiles / kPassTiles; ++pass) {
      if (pass > 0) __syncthreads();
#pragma unroll
      for (int r = 0; r < RowTiles; ++r) {
#pragma unroll
        for (int t = 0; t < kPassTiles; ++t) {
          Block::stage(shared, team * kPassTokens + t * MmaTile::kColumns, (warp * RowTiles + r) * MmaTile::kRows,
                       sums[r][pass * kPassTiles + t], lane);
        }
      }
      __syncthreads();
      Block::drain(p, shared, Teams, pass * kPassTokens, kPassTokens);
    }
    Block::merge_splits(p);
  }
};

}  // namespace turbo::cuda
