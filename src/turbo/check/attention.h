#pragma once

#include "turbo/check/random.h"
#include "turbo/check/rig.h"

namespace turbo::check {

// One sequence's part in a step.
struct Turn {
  int history = 0;  // tokens already in the cache, or kPadding
  int tokens = 1;
};

struct AttentionCase {
  std::string name;
  int heads = 1;
  int kv_heads = 1;
  int head_dim = 64;
  std::vector<Turn> turns;  // those that lead with one token are decoding
  int window = 0;
  int frequencies = 0;  // 0 to turn every dimension
  bool qk_norm = false;
  float rope_scale = 1;
  float sharpness = 1;  // the deviation of the scores
  // The last dimension, which must not be turned, adds more than fp16 holds to every q . k.
  bool huge_products = false;
  int bits = 16;
  // Every frequency is 0. Unless they have a norm, keys then reach the quantiser alike on every back end.
  bool unturned = false;
  bool gated = false;
  bool multimodal = false;  // each token's position is shifted on each of RoPE's axes
  bool drafts = false;      // every turn is decoding, however many tokens it has
};

inline std::string name_of(const AttentionCase& spec) { return spec.name; }
std::vector<AttentionCase> attention_cases();

// The root mean square of each head.
std::vector<double> head_sizes(const std::vector<float>& heads, size_t head_dim);

// The cache's layout is a back end's own, so RopeAndCache and Attention are checked together. The first writes the
// histories, to shuffled pages in some columns of a pool that starts as NaN, and the next step is the one compared.
class AttentionCheck {
 public:
  explicit AttentionCheck(const AttentionCase& spec);

  OpLimits limits() const;
  double run(Backend& backend) const;

 private:
  struct Step {
    std::vector<BatchSequence> sequences;
    std::vector<float> inputs;  // [tokens][q, k, v, and the gate if there is one]
    std::vector<int32_t> rope_shifts;
    int tokens = 0;
  };
  struct Results {
    std::vector<float> queries;  // [tokens, heads * stored_dim]; in expected_, without the padding
    std::vector<float> out;
  };

  void add_turn(const Turn& turn, int32_t slot, Random& random);
  void add_sequence(Step& step, BatchSequence sequence, Random& random) const;
  Attention op_for(Rig& rig, const Step& step, const KvCache& cache) const;
  Results compute(Backend& backend) const;
  void check_untouched(Rig& rig, const Tensor& pool) const;
  double compare_queries(const std::vector<float>& found, int stored_dim, DType act) const;
  double compare_out(const std::vector<float>& found, DType act) const;
  float scale() const;
  std::vector<double> gate_factors() const;

  AttentionCase spec_;
  Step history_, step_;
  std::vector<int32_t> pages_;  // the page tables
  int32_t page_count_ = 0;      // in the pool
  std::vector<float> q_norm_, k_norm_, frequencies_;
  Results expected_;
};

}  // namespace turbo::check
