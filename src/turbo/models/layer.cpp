#include "turbo/models/layer.h"

#include "turbo/models/attention.h"
#include "turbo/models/delta_net.h"
#include "turbo/models/feed_forward.h"

namespace turbo {
namespace {

std::unique_ptr<Sublayer> build_mixer(Builder& builder, const std::string& layer, const MixerSpec& mixer) {
  if (const auto* spec = std::get_if<DeltaNetSpec>(&mixer)) {
    return build_delta_net(builder, layer + ".delta_net", *spec);
  }
  return build_attention(builder, layer + ".attention", std::get<AttentionSpec>(mixer));
}

}  // namespace

bool divides_among(const LayerSpec& spec, int ranks) {
  const auto divides = [ranks](const auto& part) { return divides_among(part, ranks); };
  return std::visit(divides, spec.mixer) && divides_among(spec.feed_forward, ranks);
}

Layer::Layer(Builder& builder, const std::string& name, const LayerSpec& spec)
    : epsilon_(builder.model.norm_epsilon),
      mixer_norm_(builder.weights.norm_weight(name + ".mixer_norm.weight", builder.model.hidden)),
      mixer_(build_mixer(builder, name, spec.mixer)),
      feed_forward_norm_(builder.weights.norm_weight(name + ".feed_forward_norm.weight", builder.model.hidden)),
      feed_forward_(build_feed_forward(builder, name + ".feed_forward", spec.feed_forward)) {}

void Layer::add_to(const Tensor& residual, const Pass& pass) const {
  mixer_->add_to(residual, normed(residual, mixer_norm_, pass), pass);
  feed_forward_->add_to(residual, normed(residual, feed_forward_norm_, pass), pass);
}

void Layer::remember(const Tensor& residual, const Pass& pass) const {
  mixer_->remember(normed(residual, mixer_norm_, pass), pass);
}

Tensor Layer::normed(const Tensor& residual, const Buffer& weight, const Pass& pass) const {
  const Tensor out = pass.activations.normed.first_rows(residual.rows);
  pass.run(RmsNorm{residual, {}, *weight, epsilon_, out});
  return out;
}

}  // namespace turbo
