// One rank's share of a vision encoder: a transformer over the patches of each tile, then a projector.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "turbo/models/projection.h"
#include "turbo/models/vision_work.h"

namespace turbo {

// What the encoder keeps from one piece to the next, so it serves one VisionWork at a time. A piece also uses the
// decoder's Activations, and leaves nothing in them.
struct VisionBuffers {
  Buffer pixels;    // [1, bytes] u8: the caller puts the tiles at its start
  Buffer residual;  // [rows, hidden] f32
  Buffer normed;    // [rows, hidden] act: a sublayer's input, and then its term of the residual
  Buffer qkv;       // [rows, 3 * this rank's heads * head_dim] act
};

class VisionEncoder {
 public:
  using Allocate = std::function<Buffer(const std::string& name, DType, int64_t rows, int64_t columns)>;
  // Takes some of the work's tiles * tokens_per_tile embeddings, [tokens.count, the decoder's hidden] f32. They lie in
  // the decoder's residual, where the next op may overwrite them.
  using Deliver = std::function<void(Range tokens, const Tensor& embeddings)>;

  // That of `builder.model`. It raises the builder's needs to its own.
  explicit VisionEncoder(Builder& builder);

  // For work of up to `rows` rows: tiles * PatchGrid::tile_rows.
  VisionBuffers allocate(int64_t rows, const Allocate& allocate) const;

  // Runs some pieces. Each is run once, in order, on every rank. Those of the last stage deliver the embeddings, in
  // order and never two tiles' at once. The pass needs no batch and no cache.
  void run(const Pass& pass, const VisionBuffers& buffers, const VisionWork& work, Range pieces,
           const Deliver& deliver) const;

 private:
  // The arguments of AddAndNorm. `gains` is the layer scale of the sublayer before.
  struct Norm {
    Buffer gains, weight, bias;
    float epsilon = 0;

    void run(const Pass& pass, const Tensor& residual, const Tensor& x) const;
  };

  // The projection that ends a sublayer, whole on every rank or cut by its inputs.
  struct Term {
    Projection projection;
    bool cut;

    // term = kTermScale * the sublayer's output, for x that is scaled by `x_scale`.
    void run(const Pass& pass, const Tensor& x, float x_scale, const Tensor& term) const;
  };

  struct Layer {
    Norm attention_norm;
    Projection qkv;
    Buffer q_norm, k_norm;
    Term o;
    Norm feed_forward_norm;
    Projection up;
    Term down;
  };

  struct Place;

  Layer build_layer(Builder& builder, size_t index) const;
  void build_projector(Builder& builder);

  Range head_columns() const { return heads_.times(spec_.head_dim()); }

  void cut(const Place& at) const;
  void prepare(const Place& at, const Layer& layer) const;
  void attend(const Place& at, const Layer& layer) const;
  void project(const Place& at, const Tensor& out) const;

  VisionSpec spec_;
  DType activation_;
  Range heads_, units_;  // this rank's, of attention and of the feed-forward
  Buffer positions_, class_token_, rope_frequencies_;
  std::optional<Projection> patch_embedding_;
  std::vector<Layer> layers_;
  Norm projector_norm_;
  std::optional<Projection> projector_up_, projector_down_;
};

}  // namespace turbo
