#include "turbo/models/decoder.h"

#include "turbo/core/error.h"

namespace turbo {
namespace {

template <class Kind>
const Kind* first_mixer(const ModelSpec& spec) {
  for (const LayerSpec& layer : spec.layers) {
    if (const Kind* mixer = std::get_if<Kind>(&layer.mixer)) return mixer;
  }
  return nullptr;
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
  const auto divides = [ranks](const LayerSpec& layer) { return divides_among(layer, ranks); };
  return ranks <= spec.vocabulary && std::all_of(spec.layers.begin(), spec.layers.end(), divides) &&
         (!spec.mtp || divides(spec.mtp->layer));
}

Decoder::Decoder(const ModelSpec& spec, Shard shard, const Footprint& footprint, WeightStore& weights, int kv_bits,
                 int drafts, std::optional<Range> layers)
    : epsilon_(spec.norm_epsilon) {
  validate(spec);
  validate_ranks(spec, shard.count);
  const int64_t depth = spec.layers.size();
  const auto [first, count] = layers.value_or(Range{0, depth});
  require(first >= 0 && count >= 1 && first <= depth - count, "a stage cannot have ", count, " layers from ", first,
          " on, of ", depth);
  first_ = first == 0;
  last_ = first + count == depth;
  needs_.hidden = spec.hidden;
  needs_.logit_columns = ceil_div(spec.vocabulary, shard.count);
  needs_.limits.vocabulary = spec.vocabulary;
  rope_frequencies_ = weights.constant("rope frequencies", spec.rope.frequencies);
  Builder builder{spec, shard, footprint, weights, needs_, *rope_frequencies_, kv_bits, drafts};
  const auto token_table = [&](const char* name, const ProjectionSpec& table, Range tokens, bool looked_up = false) {
    StoredMatrix matrix = by_output(name, table, spec.vocabulary, spec.hidden, tokens);
    matrix.looked_up = looked_up;
    return Projection(builder, {matrix});
  };
  const ProjectionSpec embedding{spec.embedding, false, ""};

  if (first_ || (last_ && spec.mtp)) {
    embedding_ = token_table("embedding", embedding, {0, spec.vocabulary}, !(spec.tied && last_));
  }
  for (int64_t index = first; index < first + count; ++index) {
    layers_.emplace_back(builder, concat("layers.", index), spec.layers[index]);
  }
  if (last_) {
    norm_ = weights.norm_weight("norm.weight", spec.hidden);
    if (!spec.tied) {
      head_ = token_table("head", spec.head, share_of(spec.vocabulary, shard));
    } else if (shard.count > 1 || !embedding_) {
      head_ = token_table("embedding", embedding, share_of(spec.vocabulary, shard));
    }
    if (spec.mtp) mtp_.emplace(builder);
  }
  if (first_ && spec.vision) vision_.emplace(builder);
}

Tensor Decoder::forward(const Pass& pass, const std::function<void(const Tensor&)>& splice) const {
  const Tensor& ids = pass.batch.token_ids;
  const Tensor residual = pass.activations.residual.first_rows(ids.rows);
  if (first_) pass.run(Embed{&embedding_->first_matrix(), ids, residual});
  if (splice) splice(residual);
  for (const Layer& layer : layers_) layer.add_to(residual, pass);
  return residual;
}

void Decoder::head(const Pass& pass, const Tensor& states, const Tensor& rows, const Tensor& logits) const {
  output().run(pass, normed(pass, states, rows), Epilogue::store, logits);
}

void Decoder::remember_for_drafts(const Pass& pass, const Tensor& next_ids) const {
  mtp_->take(pass, normed(pass, pass.activations.residual.first_rows(next_ids.rows), {}));
  mtp_->remember(pass, embedding_->first_matrix(), next_ids);
}

void Decoder::begin_drafts(const Pass& pass, const Tensor& rows) const {
  mtp_->take(pass, normed(pass, pass.activations.residual, rows));
}

void Decoder::draft(const Pass& pass, const Tensor& logits) const {
  mtp_->predict(pass, embedding_->first_matrix(), output(), logits);
}

Tensor Decoder::normed(const Pass& pass, const Tensor& states, const Tensor& rows) const {
  const Tensor out = pass.activations.normed.first_rows(rows ? rows.rows : states.rows);
  pass.run(RmsNorm{states, rows, *norm_, epsilon_, out});
  return out;
}

}  // namespace turbo
