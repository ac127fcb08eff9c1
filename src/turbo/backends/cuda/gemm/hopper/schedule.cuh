// How the pipelined product's work falls to its blocks.
#pragma once

#include <algorithm>

#include "turbo/backends/cuda/gemm/hopper/persistent.cuh"
#include "turbo/backends/cuda/gemm/hopper/pipelined.h"
#include "turbo/backends/cuda/gemm/product.cuh"

namespace turbo::cuda {

// Some or all of the records of one tile.
struct Task {
  __device__ explicit operator bool() const { return begin < end; }

  int first_token, end_token;
  int first_row, expert_row;  // the second is where the expert starts in its stack
  int begin, end;
  int partial;  // which table takes its sums, or -1 if they are whole
};

// Blocks take whole tiles in turn. Where a last wave would leave many of them idle, its tiles are shared instead:
// their records are laid end to end, each block takes one span of them, and a second kernel adds the partial sums.
struct Schedule {
  static constexpr int kRows = 256;  // of a tile

  Schedule(const Product& p, int size, const Grouping& experts, const Launcher& launcher)
      : order{ceil_div(p.tokens, size), ceil_div(p.matrix.rows, kRows)},
        grouping(experts),
        tokens(p.tokens),
        tile_tokens(size),
        records(p.matrix.padded_columns / CudaMatrixLayout::kRecordColumns),
        blocks(launcher.multiprocessors) {
    if (grouping.tiles) return;
    const int left = order.tiles() % blocks;
    // Counted in records, a table costs more for more tokens, and so does the second kernel.
    // A few tiles after a whole wave would otherwise be cut so finely that adding them takes several trips to L2.
    span = std::max({ceil_div(left * records, blocks), tile_tokens / 16, order.tiles() > blocks ? 5 : 2});
    const int sharers = ceil_div(left * records, span);
    const bool fits = int64_t{sharers + left - 1} * tile_tokens * kRows * 4 <= launcher.scratch_bytes;
    if (fits && records - span >= 3 + tile_tokens / 12) shared_tiles = left;
    if (order.tiles() < blocks) blocks = shared_tiles > 0 ? sharers : order.tiles();
  }

  // The block's `index`th task, which is empty if it has no more.
  __device__ Task task(int index) const {
    const int block = blockIdx.x;
    if (grouping.tiles) return expert_task(block + index * blocks);
    if (block + index * blocks < whole_tiles()) return tile_task(block + index * blocks, 0, records, -1);
    const int from = block * span, to = min(from + span, shared_tiles * records);
    const int tile = from / records + index - whole_tiles() / blocks, start = tile * records;
    if (shared_tiles == 0 || tile >= shared_tiles) return {};
    return tile_task(whole_tiles() + tile, max(from - start, 0), min(to - start, records), block + tile);
  }

  __device__ Task tile_task(int tile, int begin, int end, int partial) const {
    const auto [token_block, row_block] = order.place(tile);
    const int first = token_block * tile_tokens;
    return {first, min(first + tile_tokens, tokens), row_block * kRows, 0, begin, end, partial};
  }

  // An expert's tiles are neighbours, so blocks that run together share their inputs and their weights.
  __device__ Task expert_task(int index) const {
    if (index >= *grouping.tile_count * order.row_blocks) return {};
    const ExpertTile tile = grouping.tiles[index / order.row_blocks];
    const int expert_row = tile.expert * static_cast<int>(expert_stride(grouping.rows));
    return {
        tile.first_slot, tile.first_slot + tile.slots, index % order.row_blocks * kRows, expert_row, 0, records, -1};
  }

  __device__ int whole_tiles() const { return order.tiles() - shared_tiles; }
  // A shared tile has these tables and all between them.
  __device__ int first_partial(int tile) const { return tile * records / span + tile; }
  __device__ int last_partial(int tile) const { return ((tile + 1) * records - 1) / span + tile; }
  // Tables are [tile_tokens, kRows].
  __device__ float4* partial_sums(const Product& p, int partial, int token, int row) const {
    return reinterpret_cast<float4*>(p.partials + (partial * tile_tokens + token) * kRows + row);
  }

  TileOrder order;
  Grouping grouping;
  int tokens, tile_tokens, records;
  int blocks;
  int shared_tiles = 0, span = 1;
};

}  // namespace turbo::cuda
