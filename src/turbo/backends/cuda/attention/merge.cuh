// The results of several warps, or of several blocks, over different keys, and how they become one.
#pragma once

#include "turbo/backends/cuda/attention/decode_plan.h"
#include "turbo/backends/cuda/attention/softmax.cuh"

namespace turbo::cuda::attention {

// Each part is a finished attention, which fp16 can hold since it averages values, and the softmax that weighs it.
// An item is one chunk of one row.
template <int kDim>
struct Partials {
  static constexpr int kRowItems = kDim / kChunkDims;
  static_assert(kRowItems * sizeof(Chunk) + sizeof(Softmax) == partial_bytes(kDim));

  __host__ __device__ Partials(void* memory, int64_t count, int rows)
      : items(static_cast<Chunk*>(memory)),
        states(reinterpret_cast<Softmax*>(items + count * rows * kRowItems)),
        rows(rows) {}

  __device__ Partials from(int part) const {
    Partials later = *this;
    later.items += part * rows * kRowItems;
    later.states += part * rows;
    return later;
  }

  // A warp's rows, as the first part.
  __device__ void store(RowTile<kDim>& tile) const {
    tile.finish();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = row_of(r);
      const float normalizer = tile.rows[r].normalizer();
      if (row < rows && quarter_id() == 0) states[row] = tile.rows[r];
#pragma unroll
      for (int slab = 0; slab < kDim / kSlabDims; ++slab) {
        const Chunk chunk = output_chunk(tile.output + 2 * slab, r, normalizer);
        if (row < rows) items[row * kRowItems + slab * kRowChunks + quarter_id()] = chunk;
      }
    }
  }

  // Merges the first `count` parts in their order, so the result does not depend on who finished when. Plain loads
  // serve for global memory too: no block reads a split before the fence in arrives_last.
  template <int kLoadsInFlight>
  __device__ Softmax merge(int count, unsigned item, float (&values)[kChunkDims]) const {
    Softmax total;
#pragma unroll
    for (float& value : values) value = 0;
#pragma unroll 1
    for (int first = 0; first < count; first += kLoadsInFlight) {
      Softmax parts[kLoadsInFlight];
      Chunk chunks[kLoadsInFlight];
      float best = -INFINITY;
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        // Past the end, the last part is read again and weighs nothing.
        const int row = min(first + i, count - 1) * rows + item / kRowItems;
        parts[i] = states[row];
        chunks[i] = items[row * kRowItems + item % kRowItems];
        if (first + i >= count) parts[i].sum = 0;
        best = fmaxf(best, parts[i].base);
      }
      const float factor = total.raise(best);
#pragma unroll
      for (float& value : values) value *= factor;
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const float weight = total.merge(parts[i]);
        float added[kChunkDims];
        unpack(chunks[i], added);
#pragma unroll
        for (int d = 0; d < kChunkDims; ++d) values[d] += added[d] * weight;
      }
    }
    const float normalizer = total.normalizer();
#pragma unroll
    for (float& value : values) value *= normalizer;
    return total;
  }

  Chunk* items;     // [parts][rows][kRowItems]
  Softmax* states;  // [parts][rows]
  int rows;
};

}  // namespace turbo::cuda::attention
