// One rank's share of a decoder: an embedding, layers of (mixer, feed-forward), and a head.
// A stage of a pipeline has a run of the layers. The first has the embedding and the vision encoder, and the last has
// the heads.
#pragma once

#include <optional>
#include <vector>

#include "turbo/models/mtp.h"
#include "turbo/models/projection.h"
#include "turbo/models/vision.h"

namespace turbo {

// Whether its heads and widths can be cut for that many ranks.
bool divides_among(const ModelSpec& spec, int ranks);

class Decoder {
 public:
  // Throws ModelError for a spec that cannot run, or cannot be cut for that many ranks.
  // `drafts` is the most that a step verifies for a sequence. With no `layers`, it has them all.
  Decoder(const ModelSpec& spec, Shard shard, const Footprint& footprint, WeightStore& weights, int kv_bits = 16,
          int drafts = 0, std::optional<Range> layers = std::nullopt);

  const Needs& needs() const { return needs_; }
  bool is_first() const { return first_; }
  bool is_last() const { return last_; }
  // What makes embeddings of images, or null if the model takes none or this is not its first stage.
  const VisionEncoder* vision() const { return vision_ ? &*vision_ : nullptr; }

  // Runs the batch's tokens through the layers, adding them to the cache. Returns their states, [tokens, hidden] f32.
  // `splice` may first change their embeddings, which have the same shape.
  // A later stage embeds nothing, and goes on from the states that are in Activations::residual.
  Tensor forward(const Pass& pass, const std::function<void(const Tensor&)>& splice = nullptr) const;
  // This rank's share of the vocabulary, as `share_of` cuts it.
  // logits[i] comes from states[rows[i]], or from states[i] if there are no `rows`.
  void head(const Pass& pass, const Tensor& states, const Tensor& rows, const Tensor& logits) const;

  // The rest is for a model with an MTP head, after `forward`, whose states it leaves as they are.
  // Adds the batch to the head's cache. `next_ids`, [tokens, 1] i32, are the tokens that follow the batch's.
  void remember_for_drafts(const Pass& pass, const Tensor& next_ids) const;
  // Each sequence of the first round's batch goes on from the token that `rows` names.
  void begin_drafts(const Pass& pass, const Tensor& rows) const;
  // A round, whose batch BeginStep has made. The logits are cut as the head's are.
  void draft(const Pass& pass, const Tensor& logits) const;

 private:
  Tensor normed(const Pass& pass, const Tensor& states, const Tensor& rows) const;
  const Projection& output() const { return head_ ? *head_ : *embedding_; }

  Needs needs_;
  bool first_ = true, last_ = true;
  float epsilon_;
  Buffer rope_frequencies_;
  std::optional<Projection> embedding_, head_;  // the embedding is whole, so on a lone rank it is a tied head too
  std::vector<Layer> layers_;
  Buffer norm_;
  std::optional<Mtp> mtp_;
  std::optional<VisionEncoder> vision_;
};

}  // namespace turbo
