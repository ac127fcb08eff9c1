#include "turbo/models/spec.h"

#include <algorithm>
#include <cmath>

#include "turbo/core/error.h"
#include "turbo/ops/experts.h"
#include "turbo/ops/validate.h"

namespace turbo {
namespace {

// Far beyond any real model, and small enough that no size made from them overflows 64 bits.
constexpr int64_t kMaxVocabulary = 1 << 20;
constexpr int64_t kMaxWidth = 1 << 20;
constexpr int64_t kMaxExpertWidth = 1 << 16;  // so that all the experts' rows can be counted in 32 bits
constexpr int64_t kMaxHeads = 1024;
constexpr int64_t kMaxLayers = 1024;
constexpr int64_t kMaxMerge = 16;

void validate_size(const std::string& field, int64_t value, int64_t most, int64_t multiple = 1) {
  require<ModelError>(value >= multiple && value <= most, field, ": expected ", multiple, " to ", most, ", found ",
                      value);
  require<ModelError>(value % multiple == 0, field, ": expected a multiple of ", multiple, ", found ", value);
}

void validate_epsilon(const char* field, float value) {
  require<ModelError>(std::isfinite(value) && value >= 0, field, ": expected a finite number, 0 or more, found ",
                      value);
}

void validate_finite(const char* field, const std::vector<float>& values) {
  for (const float value : values) {
    require<ModelError>(std::isfinite(value), field, ": expected finite numbers, found ", value);
  }
}

void validate_attention(const std::string& name, const AttentionSpec& spec, const ModelSpec& model) {
  validate_size(name + ".heads", spec.heads, kMaxHeads);
  validate_size(name + ".kv_heads", spec.kv_heads, spec.heads);
  require<ModelError>(spec.heads % spec.kv_heads == 0, name, ".kv_heads: expected a divisor of the ", spec.heads,
                      " heads, found ", spec.kv_heads);
  validate_size(name + ".head_dim", spec.head_dim, kMaxHeadDim, 8);
  validate_size("the number of rope.frequencies", model.rope.frequencies.size(), spec.head_dim / 2);
  require<ModelError>(spec.window >= 0, name, ".window: expected 0 or more, found ", spec.window);
}

void validate_delta_net(const std::string& name, const DeltaNetShape& shape) {
  validate_size(name + ".value_heads", shape.value_heads, kMaxHeads);
  validate_size(name + ".key_heads", shape.key_heads, shape.value_heads);
  require<ModelError>(shape.value_heads % shape.key_heads == 0, name, ".key_heads: expected a divisor of the ",
                      shape.value_heads, " value heads, found ", shape.key_heads);
  validate_size(name + ".key_dim", shape.key_dim, kMaxDeltaNetDim, 8);
  validate_size(name + ".value_dim", shape.value_dim, kMaxDeltaNetDim, 8);
}

void validate_mixer(const std::string& layer, const MixerSpec& mixer, const ModelSpec& model) {
  const auto* attention = std::get_if<AttentionSpec>(&mixer);
  const std::string name = layer + (attention ? ".attention" : ".delta_net");
  if (attention) {
    validate_attention(name, *attention, model);
  } else {
    validate_delta_net(name, std::get<DeltaNetSpec>(mixer).shape);
  }
  for (const MixerMatrix& matrix : matrices_of(mixer, model.hidden)) {
    validate_shape(concat(name, ".", matrix.name), {matrix.rows, matrix.columns, matrix.projection->format});
  }
}

void validate_block(const std::string& name, const FeedForwardSpec& spec, const ModelSpec& model) {
  validate_size(name + ".width", spec.width, kMaxWidth, 8);
  validate_shape(name + ".gate", {spec.width, model.hidden, spec.gate.format});
  validate_shape(name + ".up", {spec.width, model.hidden, spec.up.format});
  validate_shape(name + ".down", {model.hidden, spec.width, spec.down.format});
}

void validate_feed_forward(const std::string& name, const FeedForwardSpec& spec, const ModelSpec& model) {
  if (!spec.experts) return validate_block(name, spec, model);
  const ExpertsSpec& experts = *spec.experts;
  validate_size(name + ".experts", experts.count, kMaxExperts);
  validate_size(name + ".chosen", experts.chosen, experts.count);
  validate_size(name + ".width", experts.width, kMaxExpertWidth, 8);
  validate_size("hidden, in a model with experts", model.hidden, kMaxExpertWidth);
  validate_shape(name + ".router", {experts.count, model.hidden, experts.router.format});
  validate_shape(name + ".gate_up", {experts.width, model.hidden, experts.gate_up});
  validate_shape(name + ".down", {model.hidden, experts.width, experts.down});
  if (spec.width == 0) return;
  validate_block(name + ".shared", spec, model);
  require<ModelError>(!spec.down.bias, name, ".shared.down: a shared expert has no bias");
  validate_shape(name + ".shared_gate", {1, model.hidden, experts.shared_gate.format});
}

void validate_patches(const VisionSpec& spec) {
  validate_size("vision.patch", spec.patch, kMaxPatchSide);
  validate_size("vision.merge", spec.merge, kMaxMerge);
  validate_size("vision.position_side", spec.position_side, kMaxPositionSide);
  if (spec.tile != 0) validate_size("vision.tile", spec.tile, kMaxPositionSide * spec.patch, spec.patch * spec.merge);
  validate_finite("vision.mean", {spec.mean.begin(), spec.mean.end()});
  for (const float deviation : spec.deviation) {
    require<ModelError>(std::isnormal(deviation) && deviation > 0,
                        "vision.deviation: expected finite numbers above 0, found ", deviation);
  }
  validate_shape("vision.patch_embedding", {spec.hidden, spec.patch_columns(), spec.patch_embedding});
}

void validate_vision(const VisionSpec& spec, int decoder_hidden) {
  const int hidden = spec.hidden;
  validate_size("vision.hidden", hidden, kMaxWidth, 8);
  validate_patches(spec);
  validate_size("vision.heads", spec.heads, kMaxHeads);
  require<ModelError>(hidden % spec.heads == 0, "vision.heads: expected a divisor of ", hidden, ", found ", spec.heads);
  validate_size("vision.hidden / vision.heads", spec.head_dim(), kMaxPatchHeadDim, 8);
  validate_size("vision.width", spec.width, kMaxWidth, 8);
  validate_epsilon("vision.norm_epsilon", spec.norm_epsilon);
  validate_finite("vision.rope_frequencies", spec.rope_frequencies);
  if (const int count = spec.rope_frequencies.size(); count > 0) {
    require<ModelError>(count == spec.head_dim() / 4, "vision.rope_frequencies: expected none or ", spec.head_dim() / 4,
                        ", found ", count);
    require<ModelError>(!spec.class_token, "vision.rope_frequencies: expected none with a class token");
  }
  validate_size("the number of vision.layers", spec.layers.size(), kMaxLayers);
  for (size_t index = 0; index < spec.layers.size(); ++index) {
    const VisionLayerSpec& layer = spec.layers[index];
    const std::string name = concat("vision.layers.", index);
    validate_shape(name + ".attention.q", {hidden, hidden, layer.q.format});
    validate_shape(name + ".attention.k", {hidden, hidden, layer.k.format});
    validate_shape(name + ".attention.v", {hidden, hidden, layer.v.format});
    validate_shape(name + ".attention.o", {hidden, hidden, layer.o.format});
    validate_shape(name + ".feed_forward.up", {spec.width, hidden, layer.up.format});
    validate_shape(name + ".feed_forward.down", {hidden, spec.width, layer.down.format});
  }
  const ProjectorSpec& projector = spec.projector;
  validate_epsilon("vision.projector.norm_epsilon", projector.norm_epsilon);
  if (projector.width != 0) {
    validate_size("vision.projector.width", projector.width, kMaxWidth, 8);
    validate_shape("vision.projector.up", {projector.width, spec.merged_width(), projector.up.format});
  }
  validate_shape("vision.projector.down",
                 {decoder_hidden, projector.width != 0 ? projector.width : spec.merged_width(), projector.down.format});
}

void validate_mtp(const MtpSpec& spec, const ModelSpec& model) {
  validate_shape("each half of mtp.input", {model.hidden, model.hidden, spec.input.format});
  require<ModelError>(!spec.input.bias && spec.input.column_order.empty(),
                      "mtp.input: expected no bias and no column order");
  require<ModelError>(std::holds_alternative<AttentionSpec>(spec.layer.mixer),
                      "mtp.layer: expected attention, found DeltaNet");
  validate_mixer("mtp.layer", spec.layer.mixer, model);
  validate_feed_forward("mtp.layer.feed_forward", spec.layer.feed_forward, model);
  if (spec.head) validate_shape("mtp.head", {model.vocabulary, model.hidden, spec.head->format});
}

}  // namespace

std::vector<MixerMatrix> matrices_of(const MixerSpec& mixer, int hidden) {
  if (const auto* spec = std::get_if<DeltaNetSpec>(&mixer)) {
    const int keys = spec->shape.key_width(), values = spec->shape.value_width(), heads = spec->shape.value_heads;
    return {{"q", &spec->q, keys, hidden},        {"k", &spec->k, keys, hidden},
            {"v", &spec->v, values, hidden},      {"gate", &spec->gate, values, hidden},
            {"beta", &spec->beta, heads, hidden}, {"decay", &spec->decay, heads, hidden},
            {"o", &spec->o, hidden, values}};
  }
  const AttentionSpec& spec = std::get<AttentionSpec>(mixer);
  const int queries = spec.heads * spec.head_dim, keys = spec.kv_heads * spec.head_dim;
  std::vector<MixerMatrix> matrices = {
      {"q", &spec.q, queries, hidden}, {"k", &spec.k, keys, hidden}, {"v", &spec.v, keys, hidden}};
  if (spec.gate) matrices.push_back({"gate", &*spec.gate, queries, hidden});
  matrices.push_back({"o", &spec.o, hidden, queries});
  return matrices;
}

void validate(const ModelSpec& spec) {
  validate_size("vocabulary", spec.vocabulary, kMaxVocabulary);
  validate_size("token_limit", spec.token_limit, spec.vocabulary);
  validate_size("hidden", spec.hidden, kMaxWidth, 8);
  validate_size("context", spec.context, INT32_MAX);
  validate_size("the number of layers", spec.layers.size(), kMaxLayers);
  validate_epsilon("norm_epsilon", spec.norm_epsilon);
  require<ModelError>(std::isfinite(spec.rope.scale) && spec.rope.scale > 0,
                      "rope.scale: expected a finite number above 0, found ", spec.rope.scale);
  validate_finite("rope.frequencies", spec.rope.frequencies);
  for (const int pairs : {spec.rope.sections.height, spec.rope.sections.width}) {
    require<ModelError>(pairs >= 0 && pairs <= kMaxHeadDim / 2, "rope.sections: expected 0 to ", kMaxHeadDim / 2,
                        " pairs, found ", pairs);
  }

  validate_shape("embedding", {spec.vocabulary, spec.hidden, spec.embedding});
  if (spec.tied) {
    require<ModelError>(!spec.head.bias && spec.head.column_order.empty(),
                        "head: a head that is tied to the embedding has no bias and no column order");
  } else {
    validate_shape("head", {spec.vocabulary, spec.hidden, spec.head.format});
  }
  for (size_t index = 0; index < spec.layers.size(); ++index) {
    validate_mixer(concat("layers.", index), spec.layers[index].mixer, spec);
    validate_feed_forward(concat("layers.", index, ".feed_forward"), spec.layers[index].feed_forward, spec);
  }
  if (spec.mtp) validate_mtp(*spec.mtp, spec);
  if (spec.vision) validate_vision(*spec.vision, spec.hidden);
  // The cache's blocks are pages of keys and values.
  const auto attends = [](const LayerSpec& layer) { return std::holds_alternative<AttentionSpec>(layer.mixer); };
  require<ModelError>(std::any_of(spec.layers.begin(), spec.layers.end(), attends),
                      "layers: expected at least one attention layer, found none");
}

}  // namespace turbo
