#include "support/tiny_model.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "turbo/core/error.h"

namespace turbo::test {

ModelSpec tiny_spec(const TinyOptions& options) {
  ModelSpec spec;
  spec.vocabulary = options.vocabulary;
  spec.token_limit = options.token_limit;
  spec.hidden = options.hidden;
  spec.context = options.context;
  spec.norm_epsilon = 1e-5f;
  for (int pair = 0; pair < options.head_dim / 2; ++pair) {
    spec.rope.frequencies.push_back(std::pow(10000.0, -2.0 * pair / options.head_dim));
  }
  spec.tied = options.tied;
  for (int index = 0; index < options.layers; ++index) {
    const auto projection = [&](const char* input) {
      return ProjectionSpec{options.format, options.bias,
                            options.column_orders ? concat("layers.", index, ".", input, ".column_order") : ""};
    };
    const ProjectionSpec qkv = projection("attention.q"), gate_up = projection("feed_forward.gate");
    const ProjectionSpec o = projection("attention.o");
    AttentionSpec attention{
        options.heads, options.kv_heads, options.head_dim, options.qk_norm, options.window, qkv, qkv, qkv, o};
    const bool hybrid = options.delta_net.value_heads > 0;
    if (hybrid) attention.gate = qkv;
    spec.layers.push_back({attention, {options.width, gate_up, gate_up, projection("feed_forward.down")}});
    if (hybrid && index % 2 == 0) {
      spec.layers.back().mixer = DeltaNetSpec{options.delta_net, qkv, qkv, qkv, qkv, qkv, qkv, o};
    }
  }
  return spec;
}

TinyModel::TinyModel(ModelSpec spec, uint32_t seed) : spec_(std::move(spec)), seed_(seed) {
  const int64_t hidden = spec_.hidden;
  const auto norm = [&](const std::string& name, DType dtype, int64_t size) {
    put_uniform(name + ".weight", dtype, 1, size, 0.5f, 1.5f);
  };
  // Outputs have about the size of inputs, so every layer matters to the logits.
  const auto projection = [&](const std::string& name, const ProjectionSpec& stored, int64_t rows, int64_t columns) {
    put_projection(name, stored, rows, columns, 1 / std::sqrt(static_cast<float>(columns)));
  };
  put_projection("embedding", {spec_.embedding, false, ""}, spec_.vocabulary, hidden, 0.25f);
  if (!spec_.tied) put_projection("head", spec_.head, spec_.vocabulary, hidden, 0.25f);
  norm("norm", DType::f32, hidden);
  if (spec_.vision) put_vision(*spec_.vision);
  const auto put_layer = [&](const std::string& layer, const LayerSpec& parts) {
    const auto& [mixer, feed_forward] = parts;
    norm(layer + "mixer_norm", DType::f16, hidden);
    const auto* attention = std::get_if<AttentionSpec>(&mixer);
    const std::string name = layer + (attention ? "attention." : "delta_net.");
    for (const MixerMatrix& matrix : matrices_of(mixer, hidden)) {
      projection(name + matrix.name, *matrix.projection, matrix.rows, matrix.columns);
    }
    if (!attention) {
      const DeltaNetShape& shape = std::get<DeltaNetSpec>(mixer).shape;
      put_uniform(name + "convolution.weight", DType::bf16, kConvolutionTaps, shape.channels(), -1, 1);
      put_uniform(name + "log_rate.weight", DType::f32, 1, shape.value_heads, -5, -2);  // a long memory
      put_uniform(name + "step_bias.weight", DType::f16, 1, shape.value_heads, -1, 1);
      norm(name + "norm", DType::f32, shape.value_dim);
    } else if (attention->qk_norm) {
      norm(name + "q_norm", DType::bf16, attention->head_dim);
      norm(name + "k_norm", DType::bf16, attention->head_dim);
    }
    norm(layer + "feed_forward_norm", DType::bf16, hidden);
    projection(layer + "feed_forward.gate", feed_forward.gate, feed_forward.width, hidden);
    projection(layer + "feed_forward.up", feed_forward.up, feed_forward.width, hidden);
    projection(layer + "feed_forward.down", feed_forward.down, hidden, feed_forward.width);
  };
  for (size_t index = 0; index < spec_.layers.size(); ++index) {
    put_layer(concat("layers.", index, "."), spec_.layers[index]);
  }
  if (!spec_.mtp) return;
  for (const char* name : {"mtp.embedding_norm", "mtp.hidden_norm", "mtp.norm"}) norm(name, DType::f32, hidden);
  projection("mtp.input", spec_.mtp->input, hidden, 2 * hidden);
  put_layer("mtp.layer.", spec_.mtp->layer);
}

HostTensor TinyModel::read(const std::string& name) {
  const auto found = tensors_.find(name);
  require<ModelError>(found != tensors_.end(), name, ": the model has no such tensor");
  return found->second;
}

Tensor TinyModel::put(const std::string& name, DType dtype, int64_t rows, int64_t columns) {
  const auto bytes = std::make_shared<std::vector<char>>(rows * columns * size_of(dtype));
  return (tensors_[name] = {Tensor::host(bytes->data(), dtype, rows, columns), bytes}).tensor;
}

std::mt19937 TinyModel::random_for(const std::string& name) const {
  std::vector<uint32_t> words(name.begin(), name.end());
  words.push_back(seed_);
  std::seed_seq seeds(words.begin(), words.end());
  return std::mt19937(seeds);
}

void TinyModel::put_uniform(const std::string& name, DType dtype, int64_t rows, int64_t columns, float least,
                            float most) {
  std::mt19937 random = random_for(name);
  std::vector<float> values(rows * columns);
  for (float& value : values) value = std::uniform_real_distribution<float>(least, most)(random);
  narrow(values.data(), put(name, dtype, rows, columns).data, dtype, values.size());
}

void TinyModel::put_integers(const std::string& name, int64_t rows, int64_t columns, int least, int most) {
  std::mt19937 random = random_for(name);
  std::generate_n(put(name, DType::u8, rows, columns).as<uint8_t>(), rows * columns,
                  [&] { return std::uniform_int_distribution<int>(least, most)(random); });
}

void TinyModel::put_projection(const std::string& name, const ProjectionSpec& projection, int64_t rows, int64_t columns,
                               float deviation) {
  const MatrixFormat& format = projection.format;
  const float largest = deviation * std::sqrt(3.0f);
  if (format.quantized()) {
    const int middle = 1 << (format.bits - 1);
    const int64_t groups = columns / format.group;
    put_integers(name + ".weight", rows, columns * format.bits / 8, 0, 255);
    put_uniform(name + ".scales", format.dtype, rows, groups, 0.75f * largest / middle, 1.25f * largest / middle);
    if (format.zeros) put_integers(name + ".zeros", rows, groups, middle - 2, middle + 1);
  } else {
    put_uniform(name + ".weight", format.dtype, rows, columns, -largest, largest);
  }
  if (projection.bias) put_uniform(name + ".bias", DType::f16, 1, rows, -0.5f, 0.5f);
  if (!projection.column_order.empty()) {
    int32_t* order = put(projection.column_order, DType::i32, 1, columns).as<int32_t>();
    std::iota(order, order + columns, 0);
    std::shuffle(order, order + columns, random_for(projection.column_order));
  }
}

}  // namespace turbo::test
