// What a vision encoder is, without its weights. docs/format.md names the tensors that go with it.
#pragma once

#include <array>
#include <vector>

#include "turbo/models/projection_spec.h"
#include "turbo/ops/vision.h"

namespace turbo {

struct VisionLayerSpec {
  ProjectionSpec q, k, v, o, up, down;
};

// From the merged patches of a token to its embedding: a LayerNorm, then down(gelu(up(x))), or `down` alone.
struct ProjectorSpec {
  bool norm_merged = false;  // the norm is over a whole token, and not over each of its patches
  float norm_epsilon = 0;
  int width = 0;  // 0 for no `up`
  ProjectionSpec up, down;
};

struct VisionSpec {
  int patch = 0;                                    // pixels a side
  int tile = 0;                                     // pixels a side, or 0 if a picture of any size is one tile
  int merge = 1;                                    // patches a side of a token
  bool by_columns = false;                          // as in PatchGrid
  std::array<float, kColours> mean{}, deviation{};  // of colours from 0 to 1
  MatrixFormat patch_embedding;
  int position_side = 0;  // of the square table of positions
  bool class_token = false;

  int hidden = 0;
  int heads = 0;
  int width = 0;          // of the feed-forward
  bool rms_norm = false;  // in the layers, instead of LayerNorm
  float norm_epsilon = 0;
  bool qk_norm = false;
  bool layer_scale = false;
  bool tanh_gelu = false;               // in the layers
  std::vector<float> rope_frequencies;  // none, or a quarter of a head's dimensions
  std::vector<VisionLayerSpec> layers;
  ProjectorSpec projector;

  int head_dim() const { return hidden / heads; }
  int patch_columns() const { return round_up(kColours * patch * patch, 8); }
  int merged_width() const { return merge * merge * hidden; }
};

// Some tiles of one size. Their pixels are [tiles, height, width, kColours] u8.
struct ImageShape {
  int tiles = 0;
  int height = 0;  // of a tile, in pixels
  int width = 0;
};

// Throws a RequestError unless the encoder takes tiles of this size. The two below may then be called.
void validate(const VisionSpec& spec, const ImageShape& shape);

inline PatchGrid grid_of(const VisionSpec& spec, const ImageShape& shape) {
  return {shape.height / spec.patch, shape.width / spec.patch, spec.merge, spec.by_columns, spec.class_token};
}

inline int tokens_per_tile(const VisionSpec& spec, const ImageShape& shape) {
  return grid_of(spec, shape).patches() / (spec.merge * spec.merge);
}

}  // namespace turbo
