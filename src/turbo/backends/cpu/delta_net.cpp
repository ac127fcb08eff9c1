// A task takes one head of one sequence through its tokens, one by one. A token's arithmetic is then the same however
// the sequence was cut into steps.
#include <algorithm>
#include <cmath>

#include "turbo/backends/cpu/launch.h"

namespace turbo::cpu {
namespace {

constexpr int kHistory = kConvolutionTaps - 1;

float softplus(float x) { return std::max(x, 0.0f) + std::log1p(std::exp(-std::abs(x))); }

class Sequence {
 public:
  Sequence(const DeltaNet& op, int index)
      : op_(op),
        shape_(op.shape),
        state_(op.state, op.batch.states),
        index_(index),
        sequence_(*op.batch.sequences.row<BatchSequence>(index)) {}

  void run_head(const Kernels& kernels, int head) const {
    const auto out = [&](int offset) {
      return op_.out.row<float>(sequence_.first_token + offset) + head * shape_.value_dim;
    };
    if (sequence_.slot == kPadding) {
      std::fill_n(out(0), shape_.value_dim, 0.0f);
      return;
    }
    DeltaNetHead work;
    work.key_dim = shape_.key_dim;
    work.value_dim = shape_.value_dim;
    work.epsilon = op_.epsilon;
    work.norm = op_.norm.as<float>();
    for (int row = 0; row < shape_.key_dim; ++row) {
      work.rows[row] = state_.at(index_, shape_.row_unit(head, row));
      if (sequence_.start == 0) std::fill_n(work.rows[row], kStateUnit, 0.0f);
    }
    for (int tap = 0; tap < kConvolutionTaps; ++tap) {
      gather(head, work.taps[tap], [&](int channel) { return op_.convolution.row<float>(tap) + channel; });
    }

    for (int draft = 0; draft < sequence_.accepted; ++draft) kernels.delta_net_replay(work, saved_update(head, draft));

    // Drafts take the state further here, in the core's own cache, and leave the sequence's as it is.
    alignas(64) float drafted[kMaxDeltaNetDim][kStateUnit];
    float* drafted_rows[kMaxDeltaNetDim];
    for (int row = 0; row < shape_.key_dim; ++row) drafted_rows[row] = drafted[row];

    const float rate = std::exp(op_.log_rates.as<float>()[head]), bias = op_.step_biases.as<float>()[head];
    for (int offset = -kHistory; offset < sequence_.token_count; ++offset) {
      const int position = sequence_.start + offset;
      gather(head, work.window[(position + kConvolutionTaps) % kConvolutionTaps],
             [&](int channel) { return input(offset, channel); });
      if (offset < 0) continue;
      const float beta = 1 / (1 + std::exp(-*input(offset, shape_.beta(head))));
      const float decay = std::exp(-rate * softplus(*input(offset, shape_.decay(head)) + bias));
      const float* gate = input(offset, shape_.gate(head));
      if (offset < certain()) {
        kernels.delta_net(work, {position, beta, decay, gate, out(offset), work.rows, nullptr});
      } else {
        const DeltaNetUpdate update = saved_update(head, offset - certain());
        kernels.delta_net(work, {position, beta, decay, gate, out(offset), drafted_rows, &update});
        std::copy_n(drafted_rows, shape_.key_dim, work.rows);
      }
    }
  }

  // Heads share channels, so this waits until all have run.
  void save_history() const {
    if (sequence_.slot == kPadding) return;
    for (int offset = std::max(certain() - kHistory, 0); offset < sequence_.token_count; ++offset) {
      for (int channel = 0; channel < shape_.channels(); channel += kStateUnit) {
        std::copy_n(input(offset, channel), std::min(kStateUnit, shape_.channels() - channel),
                    state_.at(index_, shape_.history_unit(sequence_.start + offset, channel)));
      }
    }
  }

 private:
  static constexpr int kRun = 8;  // channels: heads and units both end on a multiple

  int certain() const { return sequence_.token_count - sequence_.drafts; }

  DeltaNetUpdate saved_update(int head, int draft) const {
    return {state_.at(index_, shape_.decays_unit(head)) + draft, state_.at(index_, shape_.key_unit(head, draft)),
            state_.at(index_, shape_.delta_unit(head, draft))};
  }

  // `offset` counts from the step's first token, and may lie before it, or before the sequence.
  const float* input(int offset, int column) const {
    static constexpr float kZeros[kRun] = {};
    if (offset >= 0) return op_.inputs.row<float>(sequence_.first_token + offset) + column;
    if (sequence_.start + offset < 0) return kZeros;
    return state_.at(index_, shape_.history_unit(sequence_.start + offset, column)) + column % kStateUnit;
  }

  template <class Find>
  void gather(int head, DeltaNetHead::Channels& channels, const Find& find) const {
    const int key_head = head / shape_.group();
    const int firsts[] = {shape_.query(key_head), shape_.key(key_head), shape_.value(head)};
    const int counts[] = {shape_.key_dim, shape_.key_dim, shape_.value_dim};
    for (int part = 0; part < 3; ++part) {
      for (int i = 0; i < counts[part]; i += kRun) std::copy_n(find(firsts[part] + i), kRun, channels[part] + i);
    }
  }

  const DeltaNet& op_;
  const DeltaNetShape& shape_;
  StateUnits state_;
  int index_;
  const BatchSequence& sequence_;
};

}  // namespace

void launch(const Resources& cpu, const DeltaNet& op) {
  const int64_t sequences = op.batch.sequences.rows, heads = op.shape.value_heads;
  cpu.pool.run(sequences * heads,
               [&](int64_t task) { Sequence(op, task / heads).run_head(cpu.kernels, task % heads); });
  cpu.pool.run(sequences, [&](int64_t index) { Sequence(op, index).save_history(); });
}

}  // namespace turbo::cpu
