// One rank's share of a decoder: an embedding, layers of (mixer, feed-forward), and a head.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "turbo/models/projection.h"
#include "turbo/models/vision.h"

namespace turbo {

// Whether its heads and widths can be cut for that many ranks.
bool divides_among(const ModelSpec& spec, int ranks);

class Decoder {
 public:
  // Throws ModelError for a spec that cannot run, or cannot be cut for that many ranks.
  Decoder(const ModelSpec& spec, Shard shard, const Footprint& footprint, WeightStore& weights, int kv_bits = 16);

  const Needs& needs() const { return needs_; }
  // What makes embeddings of images, or null if the model takes none.
  const VisionEncoder* vision() const { return vision_ ? &*vision_ : nullptr; }

  // Runs the batch's tokens through the layers, adding them to the cache. Returns their states, [tokens, hidden] f32.
  Tensor forward(const Pass& pass) const;
  // This rank's share of the vocabulary, as `share_of` cuts it.
  // logits[i] comes from states[rows[i]], or from states[i] if there are no `rows`.
  void head(const Pass& pass, const Tensor& states, const Tensor& rows, const Tensor& logits) const;

 private:
  struct Layer {
    Buffer mixer_norm;
    std::unique_ptr<Sublayer> mixer;
    Buffer feed_forward_norm;
    std::unique_ptr<Sublayer> feed_forward;
  };

  Needs needs_;
  float epsilon_;
  Buffer rope_frequencies_;
  std::optional<Projection> embedding_, head_;  // every rank holds the whole embedding, and a lone one no tied head
  std::vector<Layer> layers_;
  Buffer norm_;
  std::optional<VisionEncoder> vision_;
};

}  // namespace turbo
