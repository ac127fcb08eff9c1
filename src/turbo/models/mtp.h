// The multi-token-prediction (MTP) head of Qwen3.5 and 3.6: one more layer, with its own share of each page.
//
// At position i it reads the decoder's normed state there and the token at i + 1, and predicts the token at i + 2.
// Its own normed output then stands in for the decoder's state, so it can go on. States wait in Activations::drafting.
#pragma once

#include <optional>

#include "turbo/models/layer.h"
#include "turbo/models/projection.h"

namespace turbo {

class Mtp {
 public:
  explicit Mtp(Builder& builder);

  // Keeps normed states, [tokens, hidden] act, for the next of the two calls below.
  void take(const Pass& pass, const Tensor& states) const;
  // Only adds the batch's positions to the cache. `next_ids` are the tokens that follow them.
  void remember(const Pass& pass, const Matrix& embedding, const Tensor& next_ids) const;
  // For a batch whose ids are those that follow its positions. It takes its own output.
  // `head` is the decoder's, which serves if this has no smaller copy.
  void predict(const Pass& pass, const Matrix& embedding, const Projection& head, const Tensor& logits) const;

 private:
  // Replaces the states that were taken with the layer's input.
  Tensor mix(const Pass& pass, const Matrix& embedding, const Tensor& ids) const;

  float epsilon_;
  Buffer embedding_norm_, hidden_norm_;
  Projection of_embedding_, of_hidden_;  // the two halves of the input's matrix, whole on every rank
  Layer layer_;
  Buffer norm_;
  std::optional<Projection> head_;
};

}  // namespace turbo
