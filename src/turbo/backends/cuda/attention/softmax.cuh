// The running softmax of flash attention, in base 2.
#pragma once

#include <cfloat>
#include <climits>
#include <cmath>

#include "turbo/backends/cuda/attention/fragments.cuh"

namespace turbo::cuda::attention {

// Without exp2f's care for subnormal results, which no fp16 weight could hold.
__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// What one row knows of some keys: each weighs exp2(score - base), and their weights add up to `sum`.
struct alignas(8) Softmax {
  float base = -FLT_MAX;  // finite, so that a masked score weighs 0 before any key has been seen
  float sum = 0;

  // Lifts the base to at least `score`. Returns the factor for whatever was weighted before.
  __device__ float raise(float score) {
    const float raised = fmaxf(base, score), factor = fast_exp2(base - raised);
    base = raised;
    sum *= factor;
    return factor;
  }

  // Takes in other keys, whose base is no higher. Returns what they weigh together.
  __device__ float merge(const Softmax& other) {
    const float weight = other.sum * fast_exp2(other.base - base);
    sum += weight;
    return weight;
  }

  // A row that saw no key comes out as zeros.
  __device__ float normalizer() const { return sum == 0 ? 0 : __fdividef(1, sum); }
};

// How dot products become scores.
struct Scoring {
  Scoring(float scale, int window) : scale(scale * float{M_LOG2E}), window(window ? window : INT_MAX) {}

  __device__ int first_key(int position) const { return max(0, position - window + 1); }
  __device__ bool sees(int position, int key) const { return unsigned(position - key) < unsigned(window); }
  // Whether, of the positions from `first` to `last`, any misses some of `count` keys.
  __device__ bool masks(int first, int last, int key, int count) const {
    return key + count - 1 > first || !sees(last, key);
  }

  float scale;
  int window;
};

// A lane's share of the attention of 16 rows, over the keys that its warp has visited.
template <int kDim>
struct RowTile {
  // A base is raised only when a score passes it by this much, so the output is seldom rescaled. Weights then reach
  // 256, where fp16 is as precise as at 1.
  static constexpr float kHeadroom = 8;

  // Turns the dot products with the keys from `first_key` on into weights. `position_of(r)` is asked only if `masked`.
  // If the bases rise, `on_raise` gets the factors with which `rescale` must be called before these weights are used.
  template <int kKeyTiles, class PositionOf, class OnRaise>
  __device__ void exponentiate(Sums (&scores)[kKeyTiles], const Scoring& scoring, int first_key, bool masked,
                               PositionOf position_of, OnRaise on_raise) {
    // Rounded before the base is subtracted: fused, the best of some huge scores would miss its own base.
    for_each(scores, [&](float& score, int, int) { score = __fmul_rn(score, scoring.scale); });
    if (masked) {
      const int positions[2] = {position_of(0), position_of(1)};
      for_each(scores, [&](float& score, int r, int key) {
        if (!scoring.sees(positions[r], first_key + key)) score = -INFINITY;
      });
    }

    float best[2] = {-INFINITY, -INFINITY};
    for_each(scores, [&](float& score, int r, int) { best[r] = fmaxf(best[r], score); });
    if (__any_sync(kAllLanes, fmaxf(best[0] - rows[0].base, best[1] - rows[1].base) > kHeadroom)) {
      const auto larger = [](float a, float b) { return fmaxf(a, b); };
      on_raise(float2{rows[0].raise(reduce_row(best[0], larger)), rows[1].raise(reduce_row(best[1], larger))});
    }

    for_each(scores, [&](float& score, int r, int) {
      score = fast_exp2(score - rows[r].base);
      rows[r].sum += score;
    });
  }

  __device__ void rescale(float2 factors) {
    for_each(output, [&](float& value, int r, int) { value *= r == 0 ? factors.x : factors.y; });
  }

  // Both, for a caller whose output is at rest.
  template <int kKeyTiles, class PositionOf>
  __device__ void weigh(Sums (&scores)[kKeyTiles], Weights (&weights)[kKeyTiles], const Scoring& scoring, int first_key,
                        bool masked, PositionOf position_of) {
    exponentiate(scores, scoring, first_key, masked, position_of, [&](float2 factors) { rescale(factors); });
#pragma unroll
    for (int tile = 0; tile < kKeyTiles; ++tile) weights[tile] = to_weights(scores[tile]);
  }

  // Until this is called, a lane has summed only its own quarter of the keys.
  __device__ void finish() {
#pragma unroll
    for (Softmax& row : rows) row.sum = reduce_row(row.sum, [](float a, float b) { return a + b; });
  }

  Softmax rows[2];
  Sums output[kDim / 16] = {};  // two for each slab, and not yet divided by the rows' sums

 private:
  // Calls visit(element, r, key).
  template <int kTiles, class Visit>
  static __device__ void for_each(Sums (&tiles)[kTiles], Visit visit) {
#pragma unroll
    for (int i = 0; i < kTiles * 8; ++i) {
      const int tile = i / 8, r = i / 4 % 2, c = i % 4;
      visit(tiles[tile].at[r][c], r, tile * kSlabRows + key_of(c));
    }
  }
};

}  // namespace turbo::cuda::attention
