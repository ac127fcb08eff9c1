// A DeltaNet op as its kernels see it. In all that is here, a warp works on one head of one token, and each lane has
// four of its dimensions. Lanes beyond a narrow head have zeros.
#pragma once

#include "turbo/backends/cuda/float4.cuh"
#include "turbo/ops/ops.h"

namespace turbo::cuda::delta_net {

inline constexpr int kDim = kMaxDeltaNetDim;
inline constexpr int kHistory = kConvolutionTaps - 1;
static_assert(kDim == 4 * kWarp);

__device__ inline int lane_id() { return threadIdx.x % kWarp; }
__device__ inline int warp_id() { return threadIdx.x / kWarp; }

__device__ inline float warp_dot(float4 a, float4 b) { return warp_sum(a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w); }
__device__ inline float4 of_unit_length(float4 x) { return rsqrtf(warp_dot(x, x) + kKeyNormEpsilon) * x; }

__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
__device__ inline float4 silu(float4 x) { return x * float4{sigmoid(x.x), sigmoid(x.y), sigmoid(x.z), sigmoid(x.w)}; }

struct Layer {
  explicit Layer(const DeltaNet& op)
      : shape(op.shape),
        inputs(op.inputs.as<half>()),
        convolution(op.convolution.as<float>()),
        log_rates(op.log_rates.as<float>()),
        step_biases(op.step_biases.as<float>()),
        norm(op.norm.as<float4>()),
        epsilon(op.epsilon),
        sequences(op.batch.sequences.as<BatchSequence>()),
        state(op.state, op.batch.states),
        out(op.out.as<half>()) {}

  DeltaNetShape shape;
  const half* inputs;
  const float *convolution, *log_rates, *step_biases;
  const float4* norm;
  float epsilon;
  const BatchSequence* sequences;
  StateUnits state;
  half* out;
};

// The convolution's channels.
enum Part { kQuery, kKey, kValue, kParts };

// One value head of one sequence. An offset counts from the sequence's first token in this step.
class Head {
 public:
  __device__ Head(const Layer& layer, int index, int head)
      : layer_(layer), shape_(layer.shape), sequence_(layer.sequences[index]), index_(index), head_(head) {}

  __device__ const BatchSequence& sequence() const { return sequence_; }
  __device__ bool has(int part) const { return 4 * lane_id() < (part == kValue ? shape_.value_dim : shape_.key_dim); }
  __device__ float* state_row(int row) const { return layer_.state.at(index_, shape_.row_unit(head_, row)); }

  // What a draft saves.
  __device__ float& saved_decay(int draft) const { return layer_.state.at(index_, shape_.decays_unit(head_))[draft]; }
  __device__ float4& saved_key(int draft) const { return own_part(shape_.key_unit(head_, draft)); }
  __device__ float4& saved_delta(int draft) const { return own_part(shape_.delta_unit(head_, draft)); }

  // Those from the offset `first` on, with zeros before the sequence and after the step. Every load is made, from the
  // nearest place that exists, since one behind a branch would be waited for alone.
  template <int Count>
  __device__ void load_inputs(int part, int first, float4 (&inputs)[Count]) const {
    const int column = has(part) ? channel(part) : 0;
    uint2 fresh[Count];
    float4 saved[kHistory] = {};
#pragma unroll
    for (int i = 0; i < Count; ++i) fresh[i] = four_halves(nearest(first + i), column);
    if (first < 0) {
#pragma unroll
      for (int i = 0; i < kHistory; ++i) saved[i] = *history(max(sequence_.start + min(first + i, -1), 0), column);
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const int offset = first + i;
      const bool exists = has(part) && offset < sequence_.token_count && sequence_.start + offset >= 0;
      inputs[i] = !exists ? float4{} : i < kHistory && offset < 0 ? saved[i % kHistory] : widened(fresh[i]);
    }
  }
  __device__ int nearest(int offset) const { return max(min(offset, sequence_.token_count - 1), 0); }

  // Of the heads that share a query and a key, the first saves them.
  __device__ void save_input(int part, int offset) const {
    if (!has(part) || (part != kValue && head_ % shape_.group() != 0)) return;
    *history(sequence_.start + offset, channel(part)) = widened(four_halves(offset, channel(part)));
  }

  // `inputs` start kHistory tokens before the first result.
  template <int Tokens>
  __device__ void convolve(int part, const float4 (&inputs)[kHistory + Tokens], float4 (&results)[Tokens]) const {
    float4 taps[kConvolutionTaps];
#pragma unroll
    for (int tap = 0; tap < kConvolutionTaps; ++tap) {
      const float* weights = layer_.convolution + tap * shape_.channels() + channel(part);
      taps[tap] = has(part) ? __ldg(reinterpret_cast<const float4*>(weights)) : float4{};
    }
#pragma unroll
    for (int token = 0; token < Tokens; ++token) {
      float4 sum{};
#pragma unroll
      for (int tap = 0; tap < kConvolutionTaps; ++tap) sum = sum + taps[tap] * inputs[token + tap];
      results[token] = silu(sum);
    }
  }

  // These two are for any one thread.
  __device__ float beta(int offset) const { return sigmoid(__half2float(row(offset)[shape_.beta(head_)])); }
  __device__ float log_decay(int offset) const {
    const float x = __half2float(row(offset)[shape_.decay(head_)]) + layer_.step_biases[head_];
    return -expf(layer_.log_rates[head_]) * (fmaxf(x, 0) + log1pf(expf(-fabsf(x))));
  }

  // The norm's weights times the token's gate.
  __device__ float4 gain(int offset) const {
    const int lane = has(kValue) ? lane_id() : 0;  // the others' results are never written
    return __ldg(layer_.norm + lane) * silu(widened(four_halves(offset, shape_.gate(head_) + 4 * lane)));
  }

  // `read` is what a query of unit length read from the state. It may lie far outside fp16 on either side.
  __device__ void write_normalized(int offset, float4 read, float4 gain) const {
    read = rsqrtf(shape_.key_dim) * read;
    write(offset, rsqrtf(warp_dot(read, read) / shape_.value_dim + layer_.epsilon) * read * gain);
  }

  __device__ void write(int offset, float4 values) const {
    half* out = layer_.out + int64_t{sequence_.first_token + offset} * shape_.value_width() + head_ * shape_.value_dim;
    if (has(kValue)) reinterpret_cast<uint2*>(out)[lane_id()] = narrowed(values);
  }

 private:
  __device__ float4& own_part(int unit) const {
    return reinterpret_cast<float4*>(layer_.state.at(index_, unit))[lane_id()];
  }
  __device__ int channel(int part) const {
    const int key_head = head_ / shape_.group();
    return (part == kQuery ? shape_.query(key_head)
            : part == kKey ? shape_.key(key_head)
                           : shape_.value(head_)) +
           4 * lane_id();
  }
  __device__ const half* row(int offset) const {
    return layer_.inputs + int64_t{sequence_.first_token + offset} * shape_.input_width();
  }
  __device__ uint2 four_halves(int offset, int column) const {
    return *reinterpret_cast<const uint2*>(row(offset) + column);
  }
  __device__ float4* history(int position, int column) const {
    return reinterpret_cast<float4*>(layer_.state.at(index_, shape_.history_unit(position, column)) +
                                     column % kStateUnit);
  }

  const Layer& layer_;
  const DeltaNetShape& shape_;
  BatchSequence sequence_;
  int index_, head_;
};

// prefill.cu
void launch_prefill(const DeltaNet& op, const Launcher& launcher);
void load_prefill_kernels();

}  // namespace turbo::cuda::delta_net
