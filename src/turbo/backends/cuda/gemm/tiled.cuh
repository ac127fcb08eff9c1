// The loop for up to a few hundred tokens. Weights still go straight to registers, where they are dequantised once
// for all of a block's tokens. Activations pass through shared memory in fragment order, so that warps share them.
#pragma once

#include "turbo/backends/cuda/gemm/cores.cuh"
#include "turbo/backends/cuda/gemm/product.cuh"

namespace turbo::cuda {

// A warp takes one tile of rows and TokenTiles tiles of tokens. A team is RowWarps warps that work on one strip of
// columns, and a block has `Teams` of them, which take strips in turn.
template <class Format, class Core, int TokenTiles, int StripTiles, int RowWarps, int Teams, int MinBlocks,
          class P = Product>
struct Tiled {
  static constexpr const char* kName = Core::kName;
  static constexpr int kRows = RowWarps * MmaTile::kRows, kTokens = TokenTiles * MmaTile::kColumns;
  static constexpr int kStripColumns = StripTiles * MmaTile::kDepth;
  static constexpr int kMaxThreads = RowWarps * Teams * kWarp, kMinBlocks = MinBlocks, kTeams = Teams;
  using Block = BlockTile<kRows, kTokens, P>;

  // Shared memory: [2][Teams][StripTiles][TokenTiles] fragments of x, and afterwards kPassTokens' sums at a time.
  static constexpr int kFragments = StripTiles * TokenTiles, kStageChunks = Teams * kFragments * kWarp;
  static constexpr int kPassTiles = 4, kPassTokens = kPassTiles * MmaTile::kColumns;
  static constexpr int kSharedBytes = std::max(2 * kStageChunks * 16, (Teams * kPassTokens) * Block::kPitch * 4);
  static_assert(TokenTiles % RowWarps == 0 && TokenTiles % kPassTiles == 0);

  __device__ static void run(const P& p, float* shared) {
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp % RowWarps;
    // The shuffle tells the compiler that a warp's lanes agree.
    const int team = Teams == 1 ? 0 : __shfl_sync(kAllLanes, threadIdx.x / kWarp / RowWarps, 0);
    const int strips = p.matrix.padded_columns / kStripColumns;
    const int begin = Block::first_strip(strips, P::split()), end = Block::first_strip(strips, P::split() + 1);

    typename Format::template Strip<StripTiles> weights[2];
    const char* row_tile = p.matrix.row_tile(P::row_block() * RowWarps + warp);
    const auto load_weights = [&](int stage, int index) {
      if (index < end) weights[stage].load(p.matrix, row_tile, index, lane);
    };

    // A warp copies every RowWarps-th fragment of its team's.
    uint4* const stages = reinterpret_cast<uint4*>(shared) + team * kFragments * kWarp;
    constexpr int kCopies = kFragments / RowWarps, kCopyStride = RowWarps * kWarp;
    typename Core::template Copy<kCopies> copy;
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

    start_x(0, begin + team);
    load_weights(0, begin + team);
    Block::prefetch_row_terms(p);
    finish_x(0);
    load_weights(1, begin + team + Teams);
    __syncthreads();
    MmaTile::Sums sums[TokenTiles] = {};
    for (int first = begin; first < end; first += 2 * Teams) {
#pragma unroll
      for (int stage = 0; stage < 2; ++stage) {
        const int index = first + stage * Teams + team;
        start_x(1 - stage, index + Teams);
        if (index < end) Core::template multiply<StripTiles>(weights[stage], stages + stage * kStageChunks, lane, sums);
        finish_x(1 - stage);  // may end in a fence, which would wait for the loads below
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
