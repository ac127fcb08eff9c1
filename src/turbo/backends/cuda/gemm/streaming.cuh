// The loop for a few tokens, where reading the weights is all that counts. Weights and activations go from global
// memory straight to registers, two strips ahead. A block's warps split the columns, and meet once, at the end.
#pragma once

#include "turbo/backends/cuda/gemm/product.cuh"

namespace turbo::cuda {

template <class Format, int TokenTiles, int StripTiles, class P = Product>
struct Streaming {
  static constexpr int kRows = MmaTile::kRows, kTokens = TokenTiles * MmaTile::kColumns;
  static constexpr int kStripColumns = StripTiles * MmaTile::kDepth;
  // Volta's wider B fragments need more than the 128 registers that two of the largest blocks would leave.
  static constexpr int kMaxThreads = 8 * kWarp, kMinBlocks = kArch == 70 ? 1 : 2;
  using Block = BlockTile<kRows, kTokens, P>;
  static constexpr int kSharedBytesPerWarp = kTokens * Block::kPitch * 4;
  using Sums = MmaTile::Sums[TokenTiles];

  struct Strip {
    typename Format::template Strip<StripTiles> weights;
    uint4 x[StripTiles][TokenTiles];
  };

  // A lane's share of a tile of x, in the order of the format's weights.
  __device__ static uint4 share_of_x(const P& p, const half* row, int column, int lane) {
    if constexpr (Format::kSpreadPairs) {
      const half* tile = row + min(column, p.matrix.columns - MmaTile::kDepth);
      const auto pair = [&](int i) {
        return load_input(reinterpret_cast<const uint32_t*>(tile + pair_column<Format>(MmaTile::b_share(lane), i)));
      };
      return {pair(0), pair(1), pair(2), pair(3)};
    } else {
      return load_input(p.x_chunk(row, column + MmaTile::b_share(lane) * 8));
    }
  }

  __device__ static void multiply_tile(const Strip& strip, int tile, int lane, Sums& sums) {
    uint4 a[MmaTile::kAChunks], b[MmaTile::kBChunks];
    strip.weights.template unpack<false>(tile, a);
#pragma unroll
    for (int t = 0; t < TokenTiles; ++t) {
      MmaTile::exchange(strip.x[tile][t], lane, b);
      MmaTile::multiply(sums[t], a, b);
    }
  }

  // A group has fewer sums than weights, so it is the sums that are scaled.
  __device__ static void multiply(const Strip& strip, int lane, Sums& sums) {
    if constexpr (Format::kGroup == 0) {
#pragma unroll
      for (int tile = 0; tile < StripTiles; ++tile) multiply_tile(strip, tile, lane, sums);
    } else {
      constexpr int kRun = std::min(Format::kGroupTiles, StripTiles);
#pragma unroll
      for (int first = 0; first < StripTiles; first += kRun) {
        Sums group = {};
#pragma unroll
        for (int tile = first; tile < first + kRun; ++tile) multiply_tile(strip, tile, lane, group);
        float scales[MmaTile::kARows];
        strip.weights.scales(first, scales);
#pragma unroll
        for (int i = 0; i < MmaTile::kSums; ++i) {
          const float scale = MmaTile::at_sum_row(scales, lane, i);
#pragma unroll
          for (int t = 0; t < TokenTiles; ++t) sums[t][i] += scale * group[t][i];
        }
      }
    }
  }

  __device__ static void run(const P& p, float* shared) {
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
    const int strips = p.matrix.padded_columns / kStripColumns;
    const int begin = Block::first_strip(strips, P::split()) + warp, end = Block::first_strip(strips, P::split() + 1);

    const char* row_tile = p.matrix.row_tile(P::row_block());
    Strip even, odd;
    const auto load_weights = [&](Strip& strip, int index) { strip.weights.load(p.matrix, row_tile, index, lane); };
    const half* x_rows[TokenTiles];
#pragma unroll
    for (int t = 0; t < TokenTiles; ++t) {
      x_rows[t] = p.x_row(Block::first_token() + t * MmaTile::kColumns + MmaTile::b_column(lane));
    }
    const auto load_x = [&](Strip& strip, int index) {
#pragma unroll
      for (int tile = 0; tile < StripTiles; ++tile) {
        const int column = index * kStripColumns + tile * MmaTile::kDepth;
#pragma unroll
        for (int t = 0; t < TokenTiles; ++t) strip.x[tile][t] = share_of_x(p, x_rows[t], column, lane);
      }
    };
    const auto load = [&](Strip& strip, int index) { load_weights(strip, index), load_x(strip, index); };

    if (begin < end) load_weights(even, begin);
    if (begin + warps < end) load_weights(odd, begin + warps);
    Block::prefetch_row_terms(p);
    await_inputs();
    if (begin < end) load_x(even, begin);
    if (begin + warps < end) load_x(odd, begin + warps);
    Sums sums = {};
    for (int index = begin; index < end; index += 2 * warps) {
      multiply(even, lane, sums);
      if (index + 2 * warps < end) load(even, index + 2 * warps);
      if (index + warps < end) multiply(odd, lane, sums);
      if (index + 3 * warps < end) load(odd, index + 3 * warps);
    }

#pragma unroll
    for (int t = 0; t < TokenTiles; ++t) Block::stage(shared, warp * kTokens + t * MmaTile::kColumns, 0, sums[t], lane);
    __syncthreads();
    Block::drain(p, shared, warps, 0, kTokens);
    Block::merge_splits(p);
  }
};

}  // namespace turbo::cuda
