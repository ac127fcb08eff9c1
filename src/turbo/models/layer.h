// A layer of a decoder: a mixer and a feed-forward, each behind a norm.
#pragma once

#include <memory>
#include <string>

#include "turbo/models/sublayer.h"

namespace turbo {

bool divides_among(const LayerSpec& spec, int ranks);

class Layer {
 public:
  Layer(Builder& builder, const std::string& name, const LayerSpec& spec);

  // Both take the residual, [tokens, hidden] f32.
  void add_to(const Tensor& residual, const Pass& pass) const;
  // As Sublayer::remember.
  void remember(const Tensor& residual, const Pass& pass) const;

 private:
  Tensor normed(const Tensor& residual, const Buffer& weight, const Pass& pass) const;

  float epsilon_;
  Buffer mixer_norm_;
  std::unique_ptr<Sublayer> mixer_;
  Buffer feed_forward_norm_;
  std::unique_ptr<Sublayer> feed_forward_;
};

}  // namespace turbo
