// DeltaNet for one token a sequence, and the gate of the attention layers between.
#include "turbo/backends/cuda/delta_net/layer.cuh"
#include "turbo/backends/cuda/kernels.h"

namespace turbo::cuda {
namespace delta_net {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarp;
constexpr int kRows = kDim / kWarps;  // of the state, in each warp

// A block for each value head and sequence, which holds the head's whole state in registers. It asks for all 64 KiB
// before it uses any, so a few dozen blocks keep a card's memory busy, and the convolution hides behind that wait.
__global__ void __launch_bounds__(kThreads, 2) recur(const Layer layer) {
  __shared__ float4 convolved[kParts][kWarp], gain[kWarp];
  __shared__ float4 recalled[kWarps][kWarp], read[kWarps][kWarp];  // each warp's terms of key . state and query . state
  __shared__ float beta, decay;

  const Head head(layer, blockIdx.y, blockIdx.x);
  const int lane = lane_id(), warp = warp_id();
  if (head.sequence().slot == kPadding) {
    if (warp == 0) head.write(0, {});
    return;
  }

  // Finding a row takes a division and a load, so each lane finds one for all.
  const int first_row = warp * kRows, rows = layer.shape.key_dim - first_row;
  const auto found = reinterpret_cast<uintptr_t>(lane < min(rows, kRows) ? head.state_row(first_row + lane) : nullptr);
  const auto row = [&](int i) { return reinterpret_cast<float4*>(__shfl_sync(kAllLanes, found, i)) + lane; };
  const int held_rows = head.has(kValue) ? rows : 0;
  float4 state[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const float4* source = row(i);
    state[i] = i < held_rows && head.sequence().start > 0 ? __ldcs(source) : float4{};
  }

  if (warp < kParts) {
    float4 inputs[kConvolutionTaps], result[1];
#pragma unroll
    for (int tap = 0; tap < kConvolutionTaps; ++tap) inputs[tap] = head.input(warp, tap - kHistory);
    head.convolve<1>(warp, inputs, result);
    head.save_input(warp, 0, inputs[kHistory]);
    convolved[warp][lane] = warp == kValue ? result[0] : of_unit_length(result[0]);
  } else if (warp == kParts) {
    gain[lane] = head.gain(0);
  } else if (threadIdx.x == kThreads - 1) {
    beta = head.beta(0);
    decay = expf(head.log_decay(0));
  }
  __syncthreads();

  const float* key = reinterpret_cast<const float*>(convolved[kKey]) + first_row;
  const float* query = reinterpret_cast<const float*>(convolved[kQuery]) + first_row;
  float4 by_key{}, by_query{};
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    state[i] = decay * state[i];
    by_key = by_key + key[i] * state[i];
    by_query = by_query + query[i] * state[i];
  }
  recalled[warp][lane] = by_key;
  read[warp][lane] = by_query;
  __syncthreads();

  const auto total = [&](const float4(&terms)[kWarps][kWarp]) {
    float4 sum{};
#pragma unroll
    for (int other = 0; other < kWarps; ++other) sum = sum + terms[other][lane];
    return sum;
  };
  const float4 delta = beta * (convolved[kValue][lane] + -1.0f * total(recalled));
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    float4* target = row(i);
    if (i < held_rows) __stcs(target, state[i] + key[i] * delta);
  }
  if (warp == 0) {
    const float overlap = warp_dot(convolved[kQuery][lane], convolved[kKey][lane]);
    head.write_normalized(0, total(read) + overlap * delta, gain[lane]);
  }
}

}  // namespace
}  // namespace delta_net

void launch(const DeltaNet& op, const Launcher& launcher) {
  if (op.batch.decoding > 0) {
    launcher("DeltaNet's decode", delta_net::recur, dim3(op.shape.value_heads, op.batch.decoding), delta_net::kThreads,
             0, delta_net::Layer(op));
  }
  if (op.batch.decoding < op.batch.sequences.rows) delta_net::launch_prefill(op, launcher);
}

void load_delta_net_kernels() {
  load_kernel(delta_net::recur);
  delta_net::load_prefill_kernels();
}

}  // namespace turbo::cuda
