#include "engine/naive_decoder.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/naive_weights.h"

namespace turbo::test {
namespace {

using Vector = NaiveWeights::Vector;

class NaiveDecoder : NaiveWeights {
 public:
  explicit NaiveDecoder(TinyModel& model)
      : NaiveWeights(model), spec_(model.spec()), keys_(spec_.layers.size()), values_(spec_.layers.size()) {}

  Vector next(int32_t token) {
    Vector x = weight_row("embedding", spec_.embedding, token);
    for (size_t layer = 0; layer < spec_.layers.size(); ++layer) {
      const std::string name = "layers." + std::to_string(layer) + ".";
      add(x, attend(name + "attention.", layer, norm(name + "mixer_norm", x)));
      add(x, feed_forward(name + "feed_forward.", layer, norm(name + "feed_forward_norm", x)));
    }
    x = norm("norm", x);
    return spec_.tied ? project("embedding", {spec_.embedding, false, ""}, x) : project("head", spec_.head, x);
  }

 private:
  static void add(Vector& sum, const Vector& term) {
    for (size_t i = 0; i < sum.size(); ++i) sum[i] += term[i];
  }

  // Each stretch of x that is as long as the weight is normalised on its own.
  Vector norm(const std::string& name, Vector x) {
    const Vector weight = float_row(name + ".weight");
    for (double* part = x.data(); part < x.data() + x.size(); part += weight.size()) {
      const double mean_square = std::inner_product(part, part + weight.size(), part, 0.0) / weight.size();
      for (size_t i = 0; i < weight.size(); ++i) part[i] *= weight[i] / std::sqrt(mean_square + spec_.norm_epsilon);
    }
    return x;
  }

  Vector rope(Vector x, int head_dim, int position) const {
    const size_t pairs = spec_.rope.frequencies.size();
    for (double* head = x.data(); head < x.data() + x.size(); head += head_dim) {
      for (size_t i = 0; i < pairs; ++i) {
        const double angle = position * double{spec_.rope.frequencies[i]}, a = head[i], b = head[i + pairs];
        head[i] = spec_.rope.scale * (a * std::cos(angle) - b * std::sin(angle));
        head[i + pairs] = spec_.rope.scale * (b * std::cos(angle) + a * std::sin(angle));
      }
    }
    return x;
  }

  Vector attend(const std::string& name, size_t layer, const Vector& x) {
    const AttentionSpec& spec = attention_of(spec_.layers[layer]);
    const int position = keys_[layer].size(), size = spec.head_dim;
    Vector q = project(name + "q", spec.q, x), k = project(name + "k", spec.k, x);
    q = rope(spec.qk_norm ? norm(name + "q_norm", q) : q, size, position);
    keys_[layer].push_back(rope(spec.qk_norm ? norm(name + "k_norm", k) : k, size, position));
    values_[layer].push_back(project(name + "v", spec.v, x));

    Vector out(q.size());
    for (int head = 0; head < spec.heads; ++head) {
      const int at = head * size, kv_at = head / (spec.heads / spec.kv_heads) * size;
      double total = 0;
      for (int past = spec.window ? std::max(position + 1 - spec.window, 0) : 0; past <= position; ++past) {
        const double score = std::inner_product(&q[at], &q[at] + size, &keys_[layer][past][kv_at], 0.0);
        const double weight = std::exp(score / std::sqrt(size));
        total += weight;
        for (int i = 0; i < size; ++i) out[at + i] += weight * values_[layer][past][kv_at + i];
      }
      for (int i = 0; i < size; ++i) out[at + i] /= total;
    }
    return project(name + "o", spec.o, out);
  }

  Vector feed_forward(const std::string& name, size_t layer, const Vector& x) {
    const FeedForwardSpec& spec = spec_.layers[layer].feed_forward;
    const Vector gate = project(name + "gate", spec.gate, x);
    Vector hidden = project(name + "up", spec.up, x);
    for (size_t i = 0; i < hidden.size(); ++i) hidden[i] *= gate[i] / (1 + std::exp(-gate[i]));
    return project(name + "down", spec.down, hidden);
  }

  const ModelSpec& spec_;
  std::vector<std::vector<Vector>> keys_, values_;  // [layers][positions]
};

}  // namespace

std::vector<double> naive_logits(TinyModel& model, const std::vector<int32_t>& tokens) {
  NaiveDecoder decoder(model);
  Vector logits;
  for (const int32_t token : tokens) {
    const Vector row = decoder.next(token);
    logits.insert(logits.end(), row.begin(), row.end());
  }
  return logits;
}

}  // namespace turbo::test
