#include "turbo/models/mtp.h"

namespace turbo {
namespace {

Projection half_of_input(Builder& builder, int half) {
  const int64_t hidden = builder.model.hidden;
  StoredMatrix matrix = by_output("mtp.input", builder.model.mtp->input, hidden, 2 * hidden, {0, hidden});
  matrix.cut.columns = {half * hidden, hidden};
  return {builder, {matrix}};
}

}  // namespace

Mtp::Mtp(Builder& builder)
    : epsilon_(builder.model.norm_epsilon),
      embedding_norm_(builder.weights.norm_weight("mtp.embedding_norm.weight", builder.model.hidden)),
      hidden_norm_(builder.weights.norm_weight("mtp.hidden_norm.weight", builder.model.hidden)),
      of_embedding_(half_of_input(builder, 0)),
      of_hidden_(half_of_input(builder, 1)),
      layer_(builder, "mtp.layer", builder.model.mtp->layer),
      norm_(builder.weights.norm_weight("mtp.norm.weight", builder.model.hidden)) {
  const ModelSpec& model = builder.model;
  if (const std::optional<ProjectionSpec>& head = model.mtp->head) {
    const Range tokens = share_of(model.vocabulary, builder.shard);
    head_ = Projection(builder, {by_output("mtp.head", *head, model.vocabulary, model.hidden, tokens)});
  }
  builder.needs.drafting_width = model.hidden;
  raise_to(builder.needs.inner_width, model.hidden);
}

void Mtp::take(const Pass& pass, const Tensor& states) const {
  pass.run(Scale{states, 1, false, pass.activations.drafting.first_rows(states.rows)});
}

void Mtp::remember(const Pass& pass, const Matrix& embedding, const Tensor& next_ids) const {
  layer_.remember(mix(pass, embedding, next_ids), pass);
}

void Mtp::predict(const Pass& pass, const Matrix& embedding, const Projection& head, const Tensor& logits) const {
  const Tensor residual = mix(pass, embedding, pass.batch.token_ids);
  layer_.add_to(residual, pass);
  const Tensor normed = pass.activations.normed.first_rows(residual.rows);
  pass.run(RmsNorm{residual, {}, *norm_, epsilon_, normed});
  take(pass, normed);
  (head_ ? *head_ : head).run(pass, normed, Epilogue::store, logits);
}

Tensor Mtp::mix(const Pass& pass, const Matrix& embedding, const Tensor& ids) const {
  const Tensor residual = pass.activations.drafting.first_rows(ids.rows);
  const Tensor states = pass.activations.normed.first_rows(ids.rows);
  const Tensor tokens = table_in(pass.activations.inner, ids.rows, residual.columns);
  pass.run(RmsNorm{residual, {}, *hidden_norm_, epsilon_, states});
  pass.run(Embed{&embedding, ids, residual});
  pass.run(RmsNorm{residual, {}, *embedding_norm_, epsilon_, tokens});
  of_embedding_.run(pass, tokens, Epilogue::store, residual);
  of_hidden_.run(pass, states, Epilogue::add, residual);
  return residual;
}

}  // namespace turbo
