// The dense feed-forward: down(silu(gate(x)) * up(x)).
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "turbo/models/projection.h"

namespace turbo {

// The hidden activations of some bf16 models pass fp16's 65,504. Scaled by this they may reach 8 million, and
// those under 1/128 keep an absolute error of 4e-6.
inline constexpr float kHiddenScale = 0x1p-7f;

// The hidden activations are made in the order of `down`'s stored columns, so it needs no column order of its own.
class FeedForward : public Sublayer {
 public:
  FeedForward(Builder& builder, const std::string& name, const FeedForwardSpec& spec);

  void add_to(const Tensor& residual, const Tensor& x, const Pass& pass) const override;
  // out [tokens, hidden] f32 = this rank's term of the output, for a block without biases.
  void store_term(const Tensor& out, const Tensor& x, const Pass& pass) const;

 private:
  Tensor hidden_of(const Tensor& x, const Pass& pass) const;

  Range share_;
  std::optional<Projection> gate_up_, gate_, up_;  // the first, or the other two
  OutputProjection down_;
};

// These two also take a spec with experts.
bool divides_among(const FeedForwardSpec& spec, int ranks);
std::unique_ptr<Sublayer> build_feed_forward(Builder& builder, const std::string& name, const FeedForwardSpec& spec);

}  // namespace turbo
