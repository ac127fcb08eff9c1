#include "turbo/models/delta_net.h"

#include "turbo/core/error.h"
#include "turbo/models/projection.h"

namespace turbo {
namespace {

// What a rank keeps. Key heads are cut as KV heads are, so all ranks have states of one size.
struct Share {
  Share(const DeltaNetShape& whole, Shard shard)
      : heads(share_of(whole.value_heads, shard)),
        keys(kv_heads_of(whole.key_heads, shard).times(whole.key_dim)),
        values(heads.times(whole.value_dim)) {}

  Range heads, keys, values;
};

Projection build_inputs(Builder& builder, const std::string& name, const DeltaNetSpec& spec, const Share& share) {
  const auto part = [&](const char* suffix, const ProjectionSpec& projection, int rows, Range kept) {
    return by_output(name + suffix, projection, rows, builder.model.hidden, kept);
  };
  const int keys = spec.shape.key_width(), values = spec.shape.value_width(), heads = spec.shape.value_heads;
  const StoredMatrix beta = part(".beta", spec.beta, heads, share.heads);
  const StoredMatrix decay = part(".decay", spec.decay, heads, share.heads);
  // Otherwise the second product's output would not start on 16 bytes.
  require<ModelError>(can_fuse(beta, decay) || share.heads.count % 8 == 0, name,
                      ": beta and decay must be stored alike, unless each rank has a multiple of 8 value heads");
  return {builder,
          {part(".q", spec.q, keys, share.keys), part(".k", spec.k, keys, share.keys),
           part(".v", spec.v, values, share.values), part(".gate", spec.gate, values, share.values), beta, decay}};
}

Buffer load_convolution(Builder& builder, const std::string& name, const DeltaNetShape& whole, const Share& share) {
  const auto from = [](int first, Range kept) { return Range{first + kept.first, kept.count}; };
  return builder.weights.columns_of(
      name + ".convolution.weight", kConvolutionTaps, whole.channels(),
      {from(whole.query(0), share.keys), from(whole.key(0), share.keys), from(whole.value(0), share.values)});
}

class DeltaNetMixer : public Sublayer {
 public:
  DeltaNetMixer(Builder& builder, const std::string& name, const DeltaNetSpec& spec, const Share& share)
      : shape_(shape_on_a_rank(spec, builder.shard.count)),
        epsilon_(builder.model.norm_epsilon),
        first_unit_(builder.needs.state_units),
        inputs_(build_inputs(builder, name, spec, share)),
        output_(heads_output(builder, name + ".o", spec.o, spec.shape.value_width(), share.values)),
        convolution_(load_convolution(builder, name, spec.shape, share)),
        log_rates_(builder.weights.columns_of(name + ".log_rate.weight", 1, spec.shape.value_heads, {share.heads})),
        step_biases_(builder.weights.columns_of(name + ".step_bias.weight", 1, spec.shape.value_heads, {share.heads})),
        norm_(builder.weights.norm_weight(name + ".norm.weight", shape_.value_dim)) {
    shape_.drafts = builder.drafts;
    Needs& needs = builder.needs;
    needs.state_units += shape_.state_units();
    raise_to(needs.inner_width, shape_.input_width());
    raise_to(needs.query_width, shape_.value_width());
    raise_to(needs.limits.recurrent_heads, shape_.value_heads);
  }

  void add_to(const Tensor& residual, const Tensor& x, const Pass& pass) const override {
    const Tensor inputs = table_in(pass.activations.inner, x.rows, shape_.input_width());
    const Tensor mixed = table_in(pass.activations.queries, x.rows, shape_.value_width());

    inputs_.run(pass, x, Epilogue::store, inputs);
    pass.run(DeltaNet{inputs,
                      shape_,
                      *convolution_,
                      *log_rates_,
                      *step_biases_,
                      *norm_,
                      epsilon_,
                      pass.batch,
                      {pass.cache, first_unit_},
                      mixed});
    output_.add_to(residual, mixed, pass);
  }

 private:
  DeltaNetShape shape_;  // on this rank
  float epsilon_;
  int first_unit_;
  Projection inputs_;
  OutputProjection output_;
  Buffer convolution_, log_rates_, step_biases_, norm_;
};

}  // namespace

bool divides_among(const DeltaNetSpec& spec, int ranks) {
  return heads_divide(spec.shape.value_heads, spec.shape.key_heads, ranks);
}

DeltaNetShape shape_on_a_rank(const DeltaNetSpec& spec, int ranks) {
  DeltaNetShape shape = spec.shape;
  shape.key_heads = kv_heads_of(shape.key_heads, {0, ranks}).count;
  shape.value_heads /= ranks;
  return shape;
}

std::unique_ptr<Sublayer> build_delta_net(Builder& builder, const std::string& name, const DeltaNetSpec& spec) {
  return std::make_unique<DeltaNetMixer>(builder, name, spec, Share(spec.shape, builder.shard));
}

}  // namespace turbo
