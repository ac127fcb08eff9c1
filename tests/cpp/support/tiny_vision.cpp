#include "support/tiny_vision.h"

#include <cmath>

#include "support/tiny_model.h"
#include "turbo/core/error.h"

namespace turbo::test {

VisionSpec tiny_vision_spec(Tower tower, const MatrixFormat& format) {
  const bool large = tower == Tower::intern_large, intern = large || tower == Tower::intern,
             qwen = tower == Tower::qwen;
  const ProjectionSpec biased{format, true, ""}, qkv{format, !large, ""};
  VisionSpec spec;
  spec.patch = 3;
  spec.tile = qwen ? 0 : 24;
  spec.merge = tower == Tower::siglip ? 4 : 2;
  spec.by_columns = spec.rms_norm = spec.qk_norm = large;
  spec.mean = {0.485f, 0.456f, 0.406f};
  spec.deviation = {0.229f, 0.25f, 0.5f};
  spec.position_side = qwen ? 5 : 8;
  spec.class_token = spec.layer_scale = intern;
  spec.heads = large ? 3 : 2;
  spec.hidden = spec.heads * (format.quantized() ? format.group : qwen ? 72 : 16);
  spec.width = 3 * (format.quantized() ? format.group : 24);
  spec.norm_epsilon = 1e-6f;
  spec.tanh_gelu = !intern;
  for (int i = 0; qwen && i < spec.head_dim() / 4; ++i) {
    spec.rope_frequencies.push_back(std::pow(1e-4, 4.0 * i / spec.head_dim()));
  }
  spec.layers.assign(2, {qkv, qkv, qkv, biased, biased, biased});
  spec.projector = {intern, 1e-5f, tower == Tower::siglip ? 0 : 40, {{}, true, ""}, {{}, tower != Tower::siglip, ""}};
  return spec;
}

std::vector<uint8_t> random_pixels(const ImageShape& shape, uint32_t seed) {
  std::mt19937 random(seed);
  std::vector<uint8_t> pixels(shape.tiles * shape.height * shape.width * kColours);
  for (uint8_t& value : pixels) value = random() % 256;
  return pixels;
}

void TinyModel::put_vision(const VisionSpec& spec) {
  const int hidden = spec.hidden, merged = spec.merged_width();
  const auto gains = [&](const std::string& name, int size) { put_uniform(name, DType::bf16, 1, size, 0.5f, 1.5f); };
  const auto norm = [&](const std::string& name, int size, bool bias) {
    gains(name + ".weight", size);
    if (bias) put_uniform(name + ".bias", DType::f16, 1, size, -0.5f, 0.5f);
  };
  const auto projection = [&](const std::string& name, const ProjectionSpec& stored, int rows, int columns) {
    put_projection(name, stored, rows, columns, 1 / std::sqrt(static_cast<float>(columns)));
  };
  projection("vision.patch_embedding", {spec.patch_embedding, false, ""}, hidden, spec.patch_columns());
  put_uniform("vision.positions", DType::f32, spec.position_side * spec.position_side, hidden, -1, 2);
  if (spec.class_token) put_uniform("vision.class_token", DType::f32, 1, hidden, -2, 2);
  for (size_t index = 0; index < spec.layers.size(); ++index) {
    const auto& [q, k, v, o, up, down] = spec.layers[index];
    const std::string attention = concat("vision.layers.", index, ".attention");
    const std::string feed_forward = concat("vision.layers.", index, ".feed_forward");
    for (const std::string& sublayer : {attention, feed_forward}) {
      norm(sublayer + "_norm", hidden, !spec.rms_norm);
      if (spec.layer_scale) gains(sublayer + ".scale", hidden);
    }
    for (const auto& [name, stored] : {std::pair{".q", q}, {".k", k}, {".v", v}, {".o", o}}) {
      projection(attention + name, stored, hidden, hidden);
    }
    if (spec.qk_norm) {
      norm(attention + ".q_norm", hidden, false);
      norm(attention + ".k_norm", hidden, false);
    }
    projection(feed_forward + ".up", up, spec.width, hidden);
    projection(feed_forward + ".down", down, hidden, spec.width);
  }
  const ProjectorSpec& projector = spec.projector;
  norm("vision.projector.norm", projector.norm_merged ? merged : hidden, true);
  if (projector.width > 0) projection("vision.projector.up", projector.up, projector.width, merged);
  projection("vision.projector.down", projector.down, spec_.hidden, projector.width > 0 ? projector.width : merged);
}

}  // namespace turbo::test
