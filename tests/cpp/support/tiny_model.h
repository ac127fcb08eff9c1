// A small decoder with seeded random weights, held in memory in the engine format.
#pragma once

#include <map>
#include <random>
#include <string>
#include <vector>

#include "turbo/models/spec.h"
#include "turbo/weights/source.h"

namespace turbo::test {

struct TinyOptions {
  int layers = 2;
  int hidden = 64;
  int heads = 4;
  int kv_heads = 2;
  int head_dim = 16;
  int width = 128;
  int vocabulary = 101;
  int token_limit = 97;
  int context = 512;
  int window = 0;
  MatrixFormat format;  // of the layers' projections; the embedding and the head are fp16
  bool bias = false;
  bool qk_norm = false;
  bool tied = false;
  bool column_orders = false;  // q, k and v share one, as do gate and up
  DeltaNetShape delta_net{};  // if it has heads, the even layers are Gated DeltaNet, and the others' attention is gated
};

ModelSpec tiny_spec(const TinyOptions& options = {});

inline AttentionSpec& attention_of(LayerSpec& layer) { return std::get<AttentionSpec>(layer.mixer); }
inline const AttentionSpec& attention_of(const LayerSpec& layer) { return std::get<AttentionSpec>(layer.mixer); }

// Weights for any small spec. A tensor's values depend on the seed and its name, not on the other tensors.
class TinyModel : public WeightSource {
 public:
  explicit TinyModel(ModelSpec spec = tiny_spec(), uint32_t seed = 1);

  const ModelSpec& spec() const { return spec_; }
  // A missing tensor is a ModelError. The memory is the model's own, so a test can change a weight through it.
  HostTensor read(const std::string& name) override;
  // Adds or replaces a tensor, filled with zeros.
  Tensor put(const std::string& name, DType dtype, int64_t rows, int64_t columns);

 private:
  std::mt19937 random_for(const std::string& name) const;
  void put_uniform(const std::string& name, DType dtype, int64_t rows, int64_t columns, float least, float most);
  void put_integers(const std::string& name, int64_t rows, int64_t columns, int least, int most);
  void put_projection(const std::string& name, const ProjectionSpec& projection, int64_t rows, int64_t columns,
                      float deviation);
  void put_vision(const VisionSpec& spec);  // in tiny_vision.cpp

  ModelSpec spec_;
  uint32_t seed_;
  std::map<std::string, HostTensor> tensors_;
};

}  // namespace turbo::test
