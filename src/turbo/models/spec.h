// What a model is, without its weights. docs/format.md names the tensors that go with it.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "turbo/models/projection_spec.h"
#include "turbo/models/vision_spec.h"
#include "turbo/ops/delta_net_layout.h"
#include "turbo/ops/rope.h"

namespace turbo {

struct AttentionSpec {
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  bool qk_norm = false;
  int window = 0;  // 0 for the whole context
  ProjectionSpec q, k, v, o;
  std::optional<ProjectionSpec> gate{};  // its sigmoid multiplies the input of `o`
};

struct DeltaNetSpec {
  DeltaNetShape shape;
  ProjectionSpec q, k, v, gate, beta, decay, o;
};

using MixerSpec = std::variant<AttentionSpec, DeltaNetSpec>;

// Feed-forward blocks of one shape and format, of which a router chooses some for each token.
struct ExpertsSpec {
  int count = 0;
  int chosen = 0;
  int width = 0;
  bool normalize = false;  // the chosen experts' weights add up to 1
  ProjectionSpec router;
  MatrixFormat gate_up, down;
  ProjectionSpec shared_gate;  // one row, whose sigmoid weighs the shared expert, if there is one
};

// A dense block, or experts. If it has both, the block is the expert that all tokens share.
struct FeedForwardSpec {
  int width = 0;  // 0 for no dense block
  ProjectionSpec gate, up, down;
  std::optional<ExpertsSpec> experts = std::nullopt;
};

struct LayerSpec {
  MixerSpec mixer;
  FeedForwardSpec feed_forward;
};

// A multi-token-prediction head, which drafts: see mtp.h.
struct MtpSpec {
  ProjectionSpec input;  // [hidden, 2 * hidden]: of a token's embedding, and then of the decoder's state
  LayerSpec layer;       // with attention
  std::optional<ProjectionSpec> head{};  // a smaller copy of the model's
};

struct RopeSpec {
  std::vector<float> frequencies;  // one for each pair of turned dimensions
  float scale = 1;                 // of cos and sin (YaRN)
  RopeSections sections{};
};

struct ModelSpec {
  int vocabulary = 0;   // rows of the embedding and the head
  int token_limit = 0;  // ids from here on are padding, and are never sampled
  int hidden = 0;
  int context = 0;  // the longest that the model was made for
  float norm_epsilon = 0;
  RopeSpec rope;
  MatrixFormat embedding;
  bool tied = false;  // the head is the embedding
  ProjectionSpec head;
  std::vector<LayerSpec> layers;
  std::optional<VisionSpec> vision{};
  std::optional<MtpSpec> mtp{};
};

// One of a mixer's matrices.
struct MixerMatrix {
  const char* name;
  const ProjectionSpec* projection;
  int64_t rows, columns;
};

// All of a mixer's matrices, which point into it. The last is the output's.
std::vector<MixerMatrix> matrices_of(const MixerSpec& mixer, int hidden);

// Throws a ModelError that names the field.
void validate(const ModelSpec& spec);

}  // namespace turbo
