#pragma once

#include "turbo/check/rig.h"

namespace turbo::check {

struct PatchAttentionCase {
  int tiles = 1;
  int queries = 1;  // of a tile
  int keys = 1;
  int heads = 1;
  int head_dim = 64;
  int sharpness = 1;  // the deviation of the scores
};

std::string name_of(const PatchAttentionCase& spec);
std::vector<PatchAttentionCase> patch_attention_cases();

// Queries, keys and values each lie within a table of NaN, which shows a read beyond any of them.
class PatchAttentionCheck {
 public:
  explicit PatchAttentionCheck(const PatchAttentionCase& spec);

  OpLimits limits() const;
  double run(Backend& backend) const;

 private:
  std::vector<float> compute(Backend& backend) const;

  PatchAttentionCase spec_;
  std::vector<float> queries_, keys_, values_, expected_;
};

}  // namespace turbo::check
