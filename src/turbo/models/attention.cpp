#include "turbo/models/attention.h"

#include <cmath>

#include "turbo/models/projection.h"

namespace turbo {
namespace {

// q, k and v, and then the gate if there is one.
Projection build_inputs(Builder& builder, const std::string& name, const AttentionSpec& spec) {
  const auto part = [&](const char* suffix, const ProjectionSpec& projection, int heads, Range kept) {
    return by_output(name + suffix, projection, heads * spec.head_dim, builder.model.hidden, kept.times(spec.head_dim));
  };
  const Range heads = share_of(spec.heads, builder.shard), kv_heads = kv_heads_of(spec.kv_heads, builder.shard);
  std::vector parts = {part(".q", spec.q, spec.heads, heads), part(".k", spec.k, spec.kv_heads, kv_heads),
                       part(".v", spec.v, spec.kv_heads, kv_heads)};
  if (spec.gate) parts.push_back(part(".gate", *spec.gate, spec.heads, heads));
  return {builder, parts};
}

OutputProjection build_output(Builder& builder, const std::string& name, const AttentionSpec& spec) {
  const Range inputs = share_of(spec.heads, builder.shard).times(spec.head_dim);
  return heads_output(builder, name + ".o", spec.o, spec.heads * spec.head_dim, inputs);
}

// As many rows as `first`, which starts the buffer, and straight after it.
Tensor table_after(const Tensor& first, const Tensor& buffer, int64_t columns) {
  const Tensor both = table_in(buffer, first.rows * (first.columns + columns), 1);
  return table_in(both.slice_rows(first.size(), first.rows * columns), first.rows, columns);
}

class AttentionMixer : public Sublayer {
 public:
  AttentionMixer(Builder& builder, const std::string& name, const AttentionSpec& spec)
      : heads_(share_of(spec.heads, builder.shard).count),
        kv_heads_(kv_heads_of(spec.kv_heads, builder.shard).count),
        head_dim_(spec.head_dim),
        stored_dim_(builder.footprint.stored_dim(spec.head_dim, builder.kv_bits)),
        kv_bits_(builder.kv_bits),
        window_(spec.window),
        gate_width_(spec.gate ? out_width() : 0),
        epsilon_(builder.model.norm_epsilon),
        rope_scale_(builder.model.rope.scale),
        rope_sections_(builder.model.rope.sections),
        rope_frequencies_(builder.rope_frequencies),
        page_columns_{builder.needs.page_elements, kv_page_elements(kv_heads_, stored_dim_, kv_bits_)},
        inputs_(build_inputs(builder, name, spec)),
        output_(build_output(builder, name, spec)) {
    if (spec.qk_norm) {
      q_norm_ = builder.weights.norm_weight(name + ".q_norm.weight", head_dim_);
      k_norm_ = builder.weights.norm_weight(name + ".k_norm.weight", head_dim_);
    }
    Needs& needs = builder.needs;
    needs.page_elements += page_columns_.count;
    raise_to(needs.inner_width, qkv_width() + gate_width_ + out_width());
    raise_to(needs.query_width, heads_ * stored_dim_);
    raise_to(needs.limits.heads, heads_);
    raise_to(needs.limits.head_dim, head_dim_);
  }

  void add_to(const Tensor& residual, const Tensor& x, const Pass& pass) const override {
    const Tensor inputs = project(x, pass);
    const Tensor gate = gate_width_ > 0 ? inputs.slice_columns(qkv_width(), gate_width_) : Tensor{};
    const Tensor attended = table_after(inputs, pass.activations.inner, out_width());
    const float scale = 1 / std::sqrt(static_cast<float>(head_dim_));
    pass.run(Attention{rope_and_cache(inputs, pass), scale, window_, gate, attended});
    output_.add_to(residual, attended, pass);
  }

  void remember(const Tensor& x, const Pass& pass) const override { pass.run(rope_and_cache(project(x, pass), pass)); }

 private:
  Tensor project(const Tensor& x, const Pass& pass) const {
    const Tensor inputs = table_in(pass.activations.inner, x.rows, qkv_width() + gate_width_);
    inputs_.run(pass, x, Epilogue::store, inputs);
    return inputs;
  }

  RopeAndCache rope_and_cache(const Tensor& inputs, const Pass& pass) const {
    const Tensor qkv = inputs.slice_columns(0, qkv_width());
    const Tensor queries = table_in(pass.activations.queries, inputs.rows, heads_ * stored_dim_);
    const KvCache cache{pass.cache.slice_columns(page_columns_.first, page_columns_.count), kv_heads_, head_dim_,
                        stored_dim_, kv_bits_};
    return {qkv,         heads_,     *q_norm_, *k_norm_, epsilon_,      rope_frequencies_,
            rope_scale_, pass.batch, cache,    queries,  rope_sections_};
  }

  int qkv_width() const { return (heads_ + 2 * kv_heads_) * head_dim_; }
  int out_width() const { return heads_ * head_dim_; }

  int heads_, kv_heads_;  // on this rank
  int head_dim_, stored_dim_, kv_bits_, window_, gate_width_;
  float epsilon_, rope_scale_;
  RopeSections rope_sections_;
  Tensor rope_frequencies_;  // the decoder's
  Range page_columns_;
  Projection inputs_;
  OutputProjection output_;
  Buffer q_norm_, k_norm_;
};

}  // namespace

bool divides_among(const AttentionSpec& spec, int ranks) { return heads_divide(spec.heads, spec.kv_heads, ranks); }

std::unique_ptr<Sublayer> build_attention(Builder& builder, const std::string& name, const AttentionSpec& spec) {
  return std::make_unique<AttentionMixer>(builder, name, spec);
}

}  // namespace turbo
