#include "support/naive_encoder.h"

#include <algorithm>
#include <cmath>
#include <complex>

#include "support/naive_weights.h"

namespace turbo::test {
namespace {

using Vector = NaiveWeights::Vector;
using Table = std::vector<Vector>;

Table gelu(Table table, bool by_tanh) {
  for (Vector& row : table) {
    for (double& x : row) {
      x *= 0.5 + 0.5 * (by_tanh ? std::tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)) : std::erf(x * M_SQRT1_2));
    }
  }
  return table;
}

class NaiveEncoder : NaiveWeights {
 public:
  NaiveEncoder(TinyModel& model, const ImageShape& shape)
      : NaiveWeights(model),
        spec_(*model.spec().vision),
        height_(shape.height / spec_.patch),
        width_(shape.width / spec_.patch) {}

  Table encode(const uint8_t* tile) const {
    Table x = project("vision.patch_embedding", {spec_.patch_embedding, false, ""}, patches(tile));
    add_positions(x);
    if (spec_.class_token) x.insert(x.begin(), float_row("vision.class_token"));
    for (size_t index = 0; index < spec_.layers.size(); ++index) {
      const VisionLayerSpec& layer = spec_.layers[index];
      const auto add = [&](const char* sublayer, const auto& compute) {
        const std::string name = "vision.layers." + std::to_string(index) + sublayer;
        const Table term = compute(name, norm(name + "_norm", x, spec_.norm_epsilon, !spec_.rms_norm));
        const Vector scale = spec_.layer_scale ? float_row(name + ".scale") : Vector(spec_.hidden, 1);
        for (size_t row = 0; row < x.size(); ++row) {
          for (int i = 0; i < spec_.hidden; ++i) x[row][i] += scale[i] * term[row][i];
        }
      };
      add(".attention", [&](const std::string& name, const Table& input) { return attend(name, layer, input); });
      add(".feed_forward", [&](const std::string& name, const Table& input) {
        return project(name + ".down", layer.down, gelu(project(name + ".up", layer.up, input), spec_.tanh_gelu));
      });
    }
    if (spec_.class_token) x.erase(x.begin());

    const ProjectorSpec& projector = spec_.projector;
    x = norm("vision.projector.norm", projector.norm_merged ? merged(x) : x, projector.norm_epsilon, true);
    if (!projector.norm_merged) x = merged(x);
    if (projector.width > 0) x = gelu(project("vision.projector.up", projector.up, x), false);
    return project("vision.projector.down", projector.down, x);
  }

 private:
  Table patches(const uint8_t* pixel) const {
    const int side = spec_.patch;
    Table table(height_ * width_, Vector(spec_.patch_columns()));
    for (int y = 0; y < height_ * side; ++y) {
      for (int x = 0; x < width_ * side; ++x) {
        for (int colour = 0; colour < 3; ++colour) {
          table[y / side * width_ + x / side][(colour * side + y % side) * side + x % side] =
              (*pixel++ / 255.0 - spec_.mean[colour]) / spec_.deviation[colour];
        }
      }
    }
    return table;
  }

  // Each stored position counts for a patch by a tent about its own place.
  void add_positions(Table& table) const {
    const int side = spec_.position_side;
    const auto tent = [side](int index, int count, int stored) {
      return std::max(0.0, 1 - std::abs(index * (side - 1.0) / (count - 1) - stored));
    };
    for (int stored = 0; stored < side * side; ++stored) {
      const Vector position = float_row("vision.positions", stored);
      for (size_t row = 0; row < table.size(); ++row) {
        const double weight = tent(row / width_, height_, stored / side) * tent(row % width_, width_, stored % side);
        for (int i = 0; weight > 0 && i < spec_.hidden; ++i) table[row][i] += weight * position[i];
      }
    }
  }

  Table norm(const std::string& name, Table table, double epsilon, bool centred) const {
    const Vector weight = float_row(name + ".weight");
    const Vector bias = centred ? float_row(name + ".bias") : Vector(weight.size());
    for (Vector& x : table) {
      const double mean = centred ? std::accumulate(x.begin(), x.end(), 0.0) / x.size() : 0;
      for (double& value : x) value -= mean;
      const double rms = std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / x.size() + epsilon);
      for (size_t i = 0; i < x.size(); ++i) x[i] = x[i] / rms * weight[i] + bias[i];
    }
    return table;
  }

  Table ready(const std::string& norm_name, Table table) const {
    if (spec_.qk_norm) table = norm(norm_name, table, spec_.norm_epsilon, false);
    for (size_t row = 0; row < table.size(); ++row) {
      Vector angles;
      for (const size_t position : {row / width_, row % width_}) {
        for (const float frequency : spec_.rope_frequencies) angles.push_back(1.0 * position * frequency);
      }
      for (int head = 0; head < spec_.hidden; head += spec_.head_dim()) {
        for (size_t i = 0; i < angles.size(); ++i) {
          double &first = table[row][head + i], &second = table[row][head + angles.size() + i];
          const std::complex<double> turned = std::complex(first, second) * std::polar(1.0, angles[i]);
          first = turned.real();
          second = turned.imag();
        }
      }
    }
    return table;
  }

  Table attend(const std::string& name, const VisionLayerSpec& layer, const Table& x) const {
    const Table q = ready(name + ".q_norm", project(name + ".q", layer.q, x));
    const Table k = ready(name + ".k_norm", project(name + ".k", layer.k, x));
    const Table v = project(name + ".v", layer.v, x);
    const int dim = spec_.head_dim();
    Table out(x.size(), Vector(spec_.hidden));
    for (size_t row = 0; row < x.size(); ++row) {
      for (int head = 0; head < spec_.hidden; head += dim) {
        const double* query = &q[row][head];
        double *sums = &out[row][head], total = 0;
        for (size_t key = 0; key < x.size(); ++key) {
          const double weight = std::exp(std::inner_product(query, query + dim, &k[key][head], 0.0) / std::sqrt(dim));
          const double* value = &v[key][head];
          total += weight;
          for (int i = 0; i < dim; ++i) sums[i] += weight * value[i];
        }
        for (int i = 0; i < dim; ++i) sums[i] /= total;
      }
    }
    return project(name + ".o", layer.o, out);
  }

  Table merged(const Table& x) const {
    const int across = width_ / spec_.merge, down = height_ / spec_.merge;
    Table tokens(across * down);
    for (size_t row = 0; row < x.size(); ++row) {
      const int line = row / width_ / spec_.merge, column = row % width_ / spec_.merge;
      Vector& token = tokens[spec_.by_columns ? column * down + line : line * across + column];
      token.insert(token.end(), x[row].begin(), x[row].end());
    }
    return tokens;
  }

  const VisionSpec& spec_;
  int height_, width_;  // in patches
};

}  // namespace

Table naive_embeddings(TinyModel& model, const ImageShape& shape, const uint8_t* pixels) {
  const NaiveEncoder encoder(model, shape);
  Table embeddings;
  for (int tile = 0; tile < shape.tiles; ++tile) {
    const Table tokens = encoder.encode(pixels + tile * shape.height * shape.width * 3);
    embeddings.insert(embeddings.end(), tokens.begin(), tokens.end());
  }
  return embeddings;
}

}  // namespace turbo::test
