// The vision encoder's part of the plan.
#pragma once

#include "turbo/models/spec.h"

namespace turbo {

struct ImagePlan {
  VisionSpec encoder;
  int tile_tokens = 0;     // the most of one tile
  int batch_tokens = 0;    // the most that the encoder works on at once
  int stored_tokens = 0;   // of the table where embeddings wait: at least tile_tokens, in whole pages
  int64_t token_cost = 0;  // the multiply-adds of a prompt token, by which the encoder's work counts against a chunk
  bool multimodal_rope = false;

  int token_side() const { return encoder.patch * encoder.merge; }  // in pixels
  // Of the encoder's tables, for a batch.
  int64_t batch_rows() const;
};

// The tokens of every tile, or 0 if a picture of any size is one tile.
int fixed_tile_tokens(const VisionSpec& encoder);

// For a model that has an encoder. `tile_tokens` counts only if its tiles are not of a fixed size.
ImagePlan plan_images(const ModelSpec& spec, int tile_tokens, int prefill_chunk);

}  // namespace turbo
