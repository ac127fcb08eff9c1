#include "turbo/models/decoder.h"

#include "turbo/core/error.h"
#include "turbo/models/attention.h"
#include "turbo/models/delta_net.h"
#include "turbo/models/feed_forward.h"

namespace turbo {
namespace {

template <class Kind>
const Kind* first_mixer(const ModelSpec& spec) {
  for (const LayerSpec& layer : spec.layers) {
    if (const Kind* mixer = std::get_if<Kind>(&layer.mixer)) return mixer;
  }
  return nullptr;
}

std::unique_ptr<Sublayer> build_mixer(Builder& builder, const std::string& layer, const MixerSpec& mixer) {
  if (const auto* spec = std::get_if<DeltaNetSpec>(&mixer))
    return build_delta_net(builder, layer + ".delta_net", *spec);
  return build_attention(builder, layer + ".attention", std::get<AttentionSpec>(mixer));
}

void validate_ranks(const ModelSpec& spec, int ranks) {
  if (ranks >= 1 && divides_among(spec, ranks)) return;
  const AttentionSpec& attention = *first_mixer<AttentionSpec>(spec);
  std::string sizes = "1";
  for (int size = 2; size <= attention.heads; ++size) {
    if (divides_among(spec, size)) sizes += concat(", ", size);
  }
  std::string heads = concat(attention.heads, " heads, ", attention.kv_heads, " KV heads");
  if (const auto* recurrent = first_mixer<DeltaNetSpec>(spec)) {
    heads +=
        concat(", DeltaNet's ", recurrent->shape.key_heads, " key and ", recurrent->shape.value_heads, " value heads");
  }
  fail<ModelError>("tp: this model's ", heads, " and widths cannot be cut for ", ranks,
                   " ranks; the sizes that work are ", sizes);
}

}  // namespace

bool divides_among(const ModelSpec& spec, int ranks) {
  return ranks <= spec.vocabulary && std::all_of(spec.layers.begin(), spec.layers.end(), [&](const LayerSpec& layer) {
           const auto divides = [ranks](const auto& part) { return divides_among(part, ranks); };
           return std::visit(divides, layer.mixer) && divides_among(layer.feed_forward, ranks);
         });
}

Decoder::Decoder(const ModelSpec& spec, Shard shard, const Footprint& footprint, WeightStore& weights, int kv_bits)
    : epsilon_(spec.norm_epsilon) {
  validate(spec);
  validate_ranks(spec, shard.count);
  needs_.hidden = spec.hidden;
  needs_.logit_columns = ceil_div(spec.vocabulary, shard.count);
  needs_.limits.vocabulary = spec.vocabulary;
  rope_frequencies_ = weights.constant("rope frequencies", spec.rope.frequencies);
  Builder builder{spec, shard, footprint, weights, needs_, *rope_frequencies_, kv_bits};
  const auto token_table = [&](const char* name, const ProjectionSpec& table, Range tokens, bool looked_up = false) {
    StoredMatrix matrix = by_output(name, table, spec.vocabulary, spec.hidden, tokens);
    matrix.looked_up = looked_up;
    return Projection(builder, {matrix});
  };
  const ProjectionSpec embedding{spec.embedding, false, ""};

  embedding_ = token_table("embedding", embedding, {0, spec.vocabulary}, !spec.tied);
  for (const LayerSpec& layer : spec.layers) {
    const std::string name = concat("layers.", layers_.size());
    layers_.push_back({weights.norm_weight(name + ".mixer_norm.weight", spec.hidden),
                       build_mixer(builder, name, layer.mixer),
                       weights.norm_weight(name + ".feed_forward_norm.weight", spec.hidden),
                       build_feed_forward(builder, name + ".feed_forward", layer.feed_forward)});
  }
  norm_ = weights.norm_weight("norm.weight", spec.hidden);
  if (!spec.tied) {
    head_ = token_table("head", spec.head, share_of(spec.vocabulary, shard));
  } else if (shard.count > 1) {
    head_ = token_table("embedding", embedding, share_of(spec.vocabulary, shard));
  }
  if (spec.vision) vision_.emplace(builder);
}

Tensor Decoder::forward(const Pass& pass) const {
  const Tensor& ids = pass.batch.token_ids;
  const Tensor residual = pass.activations.residual.first_rows(ids.rows);
  const Tensor normed = pass.activations.normed.first_rows(ids.rows);

  pass.run(Embed{&embedding_->first_matrix(), ids, residual});
  for (const Layer& layer : layers_) {
    pass.run(RmsNorm{residual, {}, *layer.mixer_norm, epsilon_, normed});
    layer.mixer->add_to(residual, normed, pass);
    pass.run(RmsNorm{residual, {}, *layer.feed_forward_norm, epsilon_, normed});
    layer.feed_forward->add_to(residual, normed, pass);
  }
  return residual;
}

void Decoder::head(const Pass& pass, const Tensor& states, const Tensor& rows, const Tensor& logits) const {
  const Tensor normed = pass.activations.normed.first_rows(logits.rows);
  pass.run(RmsNorm{states, rows, *norm_, epsilon_, normed});
  (head_ ? head_ : embedding_)->run(pass, normed, Epilogue::store, logits);
}

}  // namespace turbo
