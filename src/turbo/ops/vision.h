// The ops of a vision encoder, in the terms of ops.h.
#pragma once

#include <cstdint>

#include "turbo/core/math.h"
#include "turbo/core/tensor.h"

namespace turbo {

inline constexpr int kColours = 3;
inline constexpr int kMaxPatchHeadDim = 128;
// Far beyond any real model, and small enough that what is counted from them fits in 32 bits.
inline constexpr int kMaxPatches = 1 << 20, kMaxPatchSide = 64, kMaxPositionSide = 1024;

// Which patch each row of an encoder's tables stands for. Tiles follow one another. Within one, the merge x merge
// patches of a token are neighbours, so that merging them moves nothing, and the class token comes last.
struct PatchGrid {
  struct Place {
    int tile, y, x;  // y is -1 for a class token
  };

  int height = 0;  // of a tile, in patches: a multiple of `merge`
  int width = 0;
  int merge = 1;
  bool by_columns = false;  // tokens run down a tile, and not across it
  bool class_token = false;

  TURBO_HOST_DEVICE constexpr int patches() const { return height * width; }
  TURBO_HOST_DEVICE constexpr int tile_rows() const { return patches() + class_token; }

  TURBO_HOST_DEVICE constexpr Place place(int row) const {
    const int tile = row / tile_rows(), patch = row % tile_rows();
    if (patch == patches()) return {tile, -1, 0};
    const int token = patch / (merge * merge), within = patch % (merge * merge);
    const int line = (by_columns ? height : width) / merge;
    const int y = by_columns ? token % line : token / line, x = by_columns ? token / line : token % line;
    return {tile, y * merge + within / merge, x * merge + within % merge};
  }
};

// Point `index` of `count`, spread from the first to the last of `side` others, lies between two of those.
struct Between {
  TURBO_HOST_DEVICE constexpr Between(int index, int count, int side)
      : low(count > 1 ? index * (side - 1) / (count - 1) : 0),
        high(low + 1 < side ? low + 1 : low),
        fraction(count > 1 ? static_cast<float>(index * (side - 1) % (count - 1)) / (count - 1) : 0) {}

  TURBO_HOST_DEVICE constexpr float mix(float at_low, float at_high) const {
    return (1 - fraction) * at_low + fraction * at_high;
  }

  int low, high;
  float fraction;  // the weight of `high`
};

// Starts the grid's rows from first_row on. A patch's row of `patches` is its pixels * gain + offset, ordered by
// colour, y and x, then zeros. Its row of `residual` is the table of positions, stretched bilinearly over the tile.
// A class token gets zeros and `class_token`.
struct CutPatches {
  Tensor pixels;  // [tiles * height * patch, width * patch * kColours] u8
  PatchGrid grid;
  int patch = 0;  // pixels a side
  int first_row = 0;
  float gain[kColours] = {};
  float offset[kColours] = {};
  Tensor positions;  // [side * side, hidden] f32
  int side = 0;
  Tensor class_token;  // [1, hidden] f32, if the grid has one
  Tensor patches;      // [rows, kColours * patch * patch rounded up to 8] act
  Tensor residual;     // [rows, hidden] f32
};

// Ends one sublayer and starts the next, in one pass:
//   residual += factor * gains * x
//   x = weight * r / sqrt(mean(r^2) + epsilon) + bias
// With a bias, r is the residual less its mean (LayerNorm). Without, it is the residual (RMSNorm).
struct AddAndNorm {
  Tensor residual;   // [rows, width] f32
  Tensor x;          // [rows, width] act
  float factor = 1;  // a power of two
  Tensor gains;      // [1, width] f32, optional
  Tensor weight;     // [1, width] f32
  Tensor bias;       // likewise, optional
  float epsilon = 0;
};

// Readies queries and keys in place, for the grid's rows from first_row on. With weights, each gets an RMS norm over
// all its heads together. With frequencies, pair (i, i + head_dim / 2) of each head then turns by the fp32 product
// y * frequencies[i] in the first half of the pairs, and by x * frequencies[i - head_dim / 4] in the second.
struct PatchRope {
  Tensor queries;  // [rows, heads * head_dim] act, strided
  Tensor keys;     // likewise
  int heads = 0;
  Tensor q_norm;  // [1, heads * head_dim] f32, optional
  Tensor k_norm;  // with q_norm
  float epsilon = 0;
  Tensor frequencies;  // [1, head_dim / 4] f32, optional; the grid then has no class token
  PatchGrid grid;
  int first_row = 0;
};

// Attention with no mask and no cache: each of a tile's queries sees all of that tile's keys. A tile may have fewer
// queries than keys. head_dim is a multiple of 8, up to kMaxPatchHeadDim.
struct PatchAttention {
  Tensor queries;  // [tiles * queries a tile, heads * head_dim] act, strided
  Tensor keys;     // [tiles * keys a tile, heads * head_dim] act, strided; not bound by OpLimits::tokens
  Tensor values;   // likewise
  int tiles = 0;
  int heads = 0;
  float scale = 1;  // of the scores
  Tensor out;       // shaped as the queries, contiguous
};

}  // namespace turbo
