#include "turbo/backends/cpu/kernels/entries.h"
#include "turbo/backends/cpu/kernels/functions.h"

namespace turbo::cpu::TURBO_KERNEL_ISA {
namespace {

// The state's columns are independent, so they lie across the lanes, and this many vectors of them go together.
constexpr int kStrip = 4;
static_assert(kStateUnit % (kStrip * kLanes) == 0);

float sum_of_squares(const float* x, int count) {
  Floats sums{};
  for (int i = 0; i < count; i += kLanes) {
    const Floats some = load_some(x + i, count - i, 0);
    sums = multiply_add(some, some, sums);
  }
  return sum_of_lanes(sums);
}

void convolve(const DeltaNetHead& head, int position, int part, int count, float* out) {
  for (int i = 0; i < count; i += kLanes) {
    Floats sum{};
    TURBO_UNROLL for (int tap = 0; tap < kConvolutionTaps; ++tap) {
      const float* input = head.window[(position + 1 + tap) % kConvolutionTaps][part];
      sum = multiply_add(load(head.taps[tap][part] + i), load(input + i), sum);
    }
    store_some(out + i, count - i, silu(sum));
  }
}

void scale_to_length(float* x, int count, float length) {
  const float factor = length / __builtin_sqrtf(sum_of_squares(x, count) + kKeyNormEpsilon);
  for (int i = 0; i < count; i += kLanes) store_some(x + i, count - i, load_some(x + i, count - i, 0) * factor);
}

TURBO_INLINE Floats updated(const float* state, Floats decay, Floats key, Floats delta) {
  return multiply_add(key, delta, decay * load(state));
}

// Updates one strip of the state, and replaces its `values` with what the query reads there.
void recur(const DeltaNetHead& head, const DeltaNetToken& token, const float* query, const float* key, int first,
           float* values) {
  const Floats decay = broadcast(token.decay);
  Floats recalled[kStrip] = {}, delta[kStrip], read[kStrip] = {};
  for (int row = 0; row < head.key_dim; ++row) {
    const float* state = head.rows[row] + first;
    const Floats k = broadcast(key[row]);
    TURBO_UNROLL for (int i = 0; i < kStrip; ++i) recalled[i] = multiply_add(k, load(state + i * kLanes), recalled[i]);
  }
  TURBO_UNROLL for (int i = 0; i < kStrip; ++i) {
    delta[i] = token.beta * (load(values + first + i * kLanes) - decay * recalled[i]);
    if (token.update) store(token.update->delta + first + i * kLanes, delta[i]);
  }
  for (int row = 0; row < head.key_dim; ++row) {
    const float* state = head.rows[row] + first;
    float* target = token.rows[row] + first;
    const Floats k = broadcast(key[row]), q = broadcast(query[row]);
    TURBO_UNROLL for (int i = 0; i < kStrip; ++i) {
      const Floats next = updated(state + i * kLanes, decay, k, delta[i]);
      store(target + i * kLanes, next);
      read[i] = multiply_add(q, next, read[i]);
    }
  }
  TURBO_UNROLL for (int i = 0; i < kStrip; ++i) store(values + first + i * kLanes, read[i]);
}

}  // namespace

void delta_net(const DeltaNetHead& head, const DeltaNetToken& token) {
  float query[kMaxDeltaNetDim], key[kMaxDeltaNetDim], values[kMaxDeltaNetDim] = {};
  convolve(head, token.position, 0, head.key_dim, query);
  convolve(head, token.position, 1, head.key_dim, key);
  convolve(head, token.position, 2, head.value_dim, values);
  scale_to_length(query, head.key_dim, 1 / __builtin_sqrtf(head.key_dim));
  scale_to_length(key, head.key_dim, 1);
  if (token.update) {
    *token.update->decay = token.decay;
    __builtin_memcpy(token.update->key, key, head.key_dim * sizeof(float));
  }
  for (int first = 0; first < head.value_dim; first += kStrip * kLanes) recur(head, token, query, key, first, values);

  const float factor = 1 / __builtin_sqrtf(sum_of_squares(values, head.value_dim) / head.value_dim + head.epsilon);
  for (int i = 0; i < head.value_dim; i += kLanes) {
    const int left = head.value_dim - i;
    const Floats normed = load(values + i) * factor * load_some(head.norm + i, left, 0);
    store_some(token.out + i, left, normed * silu(load_some(token.gate + i, left, 0)));
  }
}

void delta_net_replay(const DeltaNetHead& head, const DeltaNetUpdate& update) {
  const Floats decay = broadcast(*update.decay);
  for (int row = 0; row < head.key_dim; ++row) {
    float* state = head.rows[row];
    const Floats key = broadcast(update.key[row]);
    for (int i = 0; i < head.value_dim; i += kLanes)
      store(state + i, updated(state + i, decay, key, load(update.delta + i)));
  }
}

}  // namespace turbo::cpu::TURBO_KERNEL_ISA
