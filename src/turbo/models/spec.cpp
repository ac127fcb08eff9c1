#include "turbo/models/spec.h"

#include <cmath>

#include "turbo/core/error.h"
#include "turbo/ops/validate.h"

namespace turbo {
namespace {

// Far beyond any real model, and small enough that no size made from them overflows 64 bits.
constexpr int64_t kMaxVocabulary = 1 << 20;
constexpr int64_t kMaxWidth = 1 << 20;
constexpr int64_t kMaxHeads = 1024;
constexpr int64_t kMaxLayers = 1024;

void validate_size(const std::string& field, int64_t value, int64_t most, int64_t multiple = 1) {
  require<ModelError>(value >= multiple && value <= most, field, ": expected ", multiple, " to ", most, ", found ",
                      value);
  require<ModelError>(value % multiple == 0, field, ": expected a multiple of ", multiple, ", found ", value);
}

void validate_attention(const std::string& name, const AttentionSpec& spec, const ModelSpec& model) {
  validate_size(name + ".heads", spec.heads, kMaxHeads);
  validate_size(name + ".kv_heads", spec.kv_heads, spec.heads);
  require<ModelError>(spec.heads % spec.kv_heads == 0, name, ".kv_heads: expected a divisor of the ", spec.heads,
                      " heads, found ", spec.kv_heads);
  validate_size(name + ".head_dim", spec.head_dim, kMaxHeadDim, 8);
  validate_size("the number of rope.frequencies", model.rope.frequencies.size(), spec.head_dim / 2);
  require<ModelError>(spec.window >= 0, name, ".window: expected 0 or more, found ", spec.window);
  const int64_t query_width = spec.heads * spec.head_dim, kv_width = spec.kv_heads * spec.head_dim;
  validate_shape(name + ".q", {query_width, model.hidden, spec.q.format});
  validate_shape(name + ".k", {kv_width, model.hidden, spec.k.format});
  validate_shape(name + ".v", {kv_width, model.hidden, spec.v.format});
  validate_shape(name + ".o", {model.hidden, query_width, spec.o.format});
}

void validate_feed_forward(const std::string& name, const FeedForwardSpec& spec, const ModelSpec& model) {
  validate_size(name + ".width", spec.width, kMaxWidth, 8);
  validate_shape(name + ".gate", {spec.width, model.hidden, spec.gate.format});
  validate_shape(name + ".up", {spec.width, model.hidden, spec.up.format});
  validate_shape(name + ".down", {model.hidden, spec.width, spec.down.format});
}

}  // namespace

void validate(const ModelSpec& spec) {
  validate_size("vocabulary", spec.vocabulary, kMaxVocabulary);
  validate_size("token_limit", spec.token_limit, spec.vocabulary);
  validate_size("hidden", spec.hidden, kMaxWidth, 8);
  validate_size("context", spec.context, INT32_MAX);
  validate_size("the number of layers", spec.layers.size(), kMaxLayers);
  require<ModelError>(std::isfinite(spec.norm_epsilon) && spec.norm_epsilon >= 0,
                      "norm_epsilon: expected a finite number, 0 or more, found ", spec.norm_epsilon);
  require<ModelError>(std::isfinite(spec.rope.scale) && spec.rope.scale > 0,
                      "rope.scale: expected a finite number above 0, found ", spec.rope.scale);
  for (const float frequency : spec.rope.frequencies) {
    require<ModelError>(std::isfinite(frequency), "rope.frequencies: expected finite numbers, found ", frequency);
  }

  validate_shape("embedding", {spec.vocabulary, spec.hidden, spec.embedding});
  if (spec.tied) {
    require<ModelError>(!spec.head.bias && spec.head.column_order.empty(),
                        "head: a head that is tied to the embedding has no bias and no column order");
  } else {
    validate_shape("head", {spec.vocabulary, spec.hidden, spec.head.format});
  }
  for (size_t index = 0; index < spec.layers.size(); ++index) {
    validate_attention(concat("layers.", index, ".attention"), spec.layers[index].mixer, spec);
    validate_feed_forward(concat("layers.", index, ".feed_forward"), spec.layers[index].feed_forward, spec);
  }
}

}  // namespace turbo
