// DeltaNet for the decoding sequences: one token each, and their drafts.
#include "turbo/backends/cuda/delta_net/layer.cuh"
#include "turbo/backends/cuda/kernels.h"

namespace turbo::cuda {
namespace delta_net {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarp;
constexpr int kRows = kDim / kWarps;  // of the state, in each warp

using Vector = float4[kWarp];

// All that the recurrence needs of a token.
struct Token {
  Vector convolved[kParts], gain;
  float beta, decay;
};

// What an accepted draft of the last step does to the state.
struct Update {
  Vector key, delta;
  float decay;
};

// The dynamic shared memory holds a step's tokens, and then the updates.
constexpr int shared_bytes(int width, int drafts) { return width * sizeof(Token) + drafts * sizeof(Update); }

// A warp's rows of a head's state, in registers.
class State {
 public:
  // Finding a row takes a division and a load, so each lane finds one for all.
  __device__ State(const Layer& layer, const Head& head) : first_row_(warp_id() * kRows) {
    const int rows = head.sequence().slot == kPadding ? 0 : min(layer.shape.key_dim - first_row_, kRows);
    found_ = reinterpret_cast<uintptr_t>(lane_id() < rows ? head.state_row(first_row_ + lane_id()) : nullptr);
    held_rows_ = head.has(kValue) ? rows : 0;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const float4* source = row(i);
      rows_[i] = i < held_rows_ ? __ldcs(source) : float4{};
    }
  }

  __device__ void clear() {
#pragma unroll
    for (float4& values : rows_) values = {};
  }

  // This warp's term of vector . state.
  __device__ float4 read(const Vector& vector) const {
    float4 sum{};
#pragma unroll
    for (int i = 0; i < kRows; ++i) sum = sum + element(vector, i) * rows_[i];
    return sum;
  }

  __device__ void update(float decay, const Vector& key, float4 delta) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) rows_[i] = decay * rows_[i] + element(key, i) * delta;
  }

  __device__ void store() const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      float4* target = row(i);
      if (i < held_rows_) __stcs(target, rows_[i]);
    }
  }

 private:
  __device__ float4* row(int i) const {
    return reinterpret_cast<float4*>(__shfl_sync(kAllLanes, found_, i)) + lane_id();
  }
  __device__ float element(const Vector& vector, int i) const {
    return reinterpret_cast<const float*>(vector)[first_row_ + i];
  }

  float4 rows_[kRows];
  uintptr_t found_;
  int first_row_, held_rows_;
};

// Warps share out the parts of every token, and the updates.
__device__ void gather(const Head& head, Token* tokens, Update* updates) {
  constexpr int kGain = kParts, kGates = kGain + 1, kSaves = kGates + 1, kTasks = kSaves + kParts;
  const int lane = lane_id(), count = head.sequence().token_count;
  for (int task = warp_id(); task < count * kTasks; task += kWarps) {
    const int offset = task % count, part = task / count;
    Token& token = tokens[offset];
    if (part < kParts) {
      float4 inputs[kConvolutionTaps], result[1];
      head.load_inputs(part, offset - kHistory, inputs);
      head.convolve<1>(part, inputs, result);
      token.convolved[part][lane] = part == kValue ? result[0] : of_unit_length(result[0]);
    } else if (part == kGain) {
      token.gain[lane] = head.gain(offset);
    } else if (part >= kSaves) {
      head.save_input(part - kSaves, offset);
    } else if (lane == 0) {
      token.beta = head.beta(offset);
      token.decay = expf(head.log_decay(offset));
    }
  }
  const int draft = kWarps - 1 - warp_id();
  static_assert(kMaxDrafts <= kWarps);
  if (draft >= head.sequence().accepted) return;
  updates[draft].key[lane] = head.saved_key(draft);
  updates[draft].delta[lane] = head.saved_delta(draft);
  if (lane == 0) updates[draft].decay = head.saved_decay(draft);
}

// A block for each value head and sequence, which holds the head's whole state in registers. It asks for all 64 KiB
// before it uses any, so a few dozen blocks keep a card's memory busy, and the convolution hides behind that wait.
__global__ void __launch_bounds__(kThreads, 2) recur(const Layer layer, int width) {
  extern __shared__ Token tokens[];
  // Each warp's terms of key . state and query . state. Tokens take turns, so that each needs only one barrier.
  __shared__ Vector recalled[2][kWarps], read[2][kWarps];
  Update* updates = reinterpret_cast<Update*>(tokens + width);

  // The state and its table were last written before BeginStep, which never starts early.
  State state(layer, Head(layer, blockIdx.y, blockIdx.x));
  await_inputs();
  const Head head(layer, blockIdx.y, blockIdx.x);
  const int lane = lane_id(), warp = warp_id();
  if (head.sequence().slot == kPadding) {
    if (warp == 0) head.write(0, {});
    return;
  }
  gather(head, tokens, updates);
  __syncthreads();

  if (head.sequence().start == 0) state.clear();
  for (int draft = 0; draft < head.sequence().accepted; ++draft) {
    state.update(updates[draft].decay, updates[draft].key, updates[draft].delta[lane]);
  }
  for (int offset = 0; offset < head.sequence().token_count; ++offset) {
    const Token& token = tokens[offset];
    const Vector &key = token.convolved[kKey], &query = token.convolved[kQuery];
    recalled[offset % 2][warp][lane] = state.read(key);
    read[offset % 2][warp][lane] = state.read(query);
    __syncthreads();

    const auto decayed_total = [&](const Vector(&terms)[kWarps]) {
      float4 sum{};
#pragma unroll
      for (int other = 0; other < kWarps; ++other) sum = sum + terms[other][lane];
      return token.decay * sum;
    };
    const float4 delta = token.beta * (token.convolved[kValue][lane] - decayed_total(recalled[offset % 2]));
    if (warp == offset) {
      const float overlap = warp_dot(query[lane], key[lane]);
      head.write_normalized(offset, decayed_total(read[offset % 2]) + overlap * delta, token.gain[lane]);
    } else if (warp == 0) {
      head.saved_key(offset - 1) = key[lane];
      head.saved_delta(offset - 1) = delta;
      if (lane == 0) head.saved_decay(offset - 1) = token.decay;
    }
    state.update(token.decay, key, delta);
    if (offset == 0) state.store();
  }
}

}  // namespace
}  // namespace delta_net

void launch(const DeltaNet& op, const Launcher& launcher) {
  static_assert(kMaxDrafts < delta_net::kWarps);  // a warp writes each token's output
  if (op.batch.decoding > 0) {
    launcher.early("DeltaNet's decode", delta_net::recur, dim3(op.shape.value_heads, op.batch.decoding),
                   delta_net::kThreads, delta_net::shared_bytes(op.batch.width, op.shape.drafts), delta_net::Layer(op),
                   op.batch.width);
  }
  if (op.batch.decoding < op.batch.sequences.rows) delta_net::launch_prefill(op, launcher);
}

void load_delta_net_kernels() {
  load_kernel(delta_net::recur, delta_net::shared_bytes(kMaxDrafts + 1, kMaxDrafts));
  delta_net::load_prefill_kernels();
}

}  // namespace turbo::cuda
