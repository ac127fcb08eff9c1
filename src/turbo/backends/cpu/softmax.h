#pragma once

#include <algorithm>
#include <cmath>

#include "turbo/backends/cpu/kernels.h"

namespace turbo::cpu {

// What a block of queries has gathered from the spans so far, with heads of at most MaxDim.
template <int MaxDim>
class RunningSoftmax {
 public:
  void start(int count, int dim) {
    count_ = count;
    dim_ = dim;
    std::fill_n(states_, count, SoftmaxState{-INFINITY, 0});
    std::fill_n(sums_, count * dim, 0.f);
  }

  // Takes in the next span, as Kernels::attend left it.
  void merge(const SoftmaxState* states, const float* sums) {
    for (int i = 0; i < count_; ++i) {
      if (states[i].total == 0) continue;
      const float largest = std::max(states_[i].largest, states[i].largest);
      const float ours = std::exp(states_[i].largest - largest), theirs = std::exp(states[i].largest - largest);
      states_[i] = {largest, ours * states_[i].total + theirs * states[i].total};
      for (int d = i * dim_; d < (i + 1) * dim_; ++d) sums_[d] = ours * sums_[d] + theirs * sums[d];
    }
  }

  void attend(const Kernels& kernels, const AttentionBlock& block, int span) {
    SoftmaxState states[kBlockQueries];
    alignas(64) float sums[kBlockQueries * MaxDim];
    kernels.attend(block, span, states, sums);
    merge(states, sums);
  }

  // A query that has seen nothing gets zeros.
  void write(int query, int head_dim, float* out) const {
    const float factor = states_[query].total == 0 ? 0 : 1 / states_[query].total;
    for (int d = 0; d < head_dim; ++d) out[d] = factor * sums_[query * dim_ + d];
  }

 private:
  int count_, dim_;
  SoftmaxState states_[kBlockQueries];
  alignas(64) float sums_[kBlockQueries * MaxDim];  // [count, dim]
};

}  // namespace turbo::cpu
