#include <algorithm>
#include <cmath>
#include <vector>

#include "turbo/ops/reference/kernels.h"

namespace turbo::reference {
namespace {

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double silu(double x) { return x * sigmoid(x); }
double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }

double sum_of_squares(const std::vector<double>& values) {
  double sum = 0;
  for (const double value : values) sum += value * value;
  return sum;
}

std::vector<double> of_unit_length(std::vector<double> values) {
  const double length = std::sqrt(sum_of_squares(values) + kKeyNormEpsilon);
  for (double& value : values) value /= length;
  return values;
}

// One token of one sequence.
class Token {
 public:
  Token(const DeltaNet& op, int sequence, int position, const float* input)
      : op_(op),
        shape_(op.shape),
        state_(op.state, op.batch.states),
        sequence_(sequence),
        position_(position),
        input_(input) {}

  void run(float* out) const {
    for (int channel = 0; channel < shape_.channels(); ++channel) history(position_, channel) = input_[channel];
    for (int head = 0; head < shape_.value_heads; ++head) {
      const std::vector<double> read = recur(head);
      const double rms = std::sqrt(sum_of_squares(read) / shape_.value_dim + op_.epsilon);
      for (int i = 0; i < shape_.value_dim; ++i) {
        const double gate = silu(input_[shape_.gate(head) + i]);
        out[head * shape_.value_dim + i] = static_cast<float>(op_.norm.as<float>()[i] * read[i] / rms * gate);
      }
    }
  }

 private:
  float& history(int position, int channel) const {
    return state_.at(sequence_, shape_.history_unit(position, channel))[channel % kStateUnit];
  }

  std::vector<double> convolved(int first_channel, int count) const {
    std::vector<double> values(count);
    for (int i = 0; i < count; ++i) {
      for (int tap = 0; tap < kConvolutionTaps; ++tap) {
        const int position = position_ - (kConvolutionTaps - 1) + tap, channel = first_channel + i;
        if (position >= 0) values[i] += double{op_.convolution.row<float>(tap)[channel]} * history(position, channel);
      }
      values[i] = silu(values[i]);
    }
    return values;
  }

  // Updates the head's state, and returns what the query reads from it.
  std::vector<double> recur(int head) const {
    const int key_head = head / shape_.group(), key_dim = shape_.key_dim;
    const std::vector<double> query = of_unit_length(convolved(shape_.query(key_head), key_dim));
    const std::vector<double> key = of_unit_length(convolved(shape_.key(key_head), key_dim));
    const std::vector<double> value = convolved(shape_.value(head), shape_.value_dim);
    const double beta = sigmoid(input_[shape_.beta(head)]);
    const double step = softplus(double{input_[shape_.decay(head)]} + op_.step_biases.as<float>()[head]);
    const double decay = std::exp(-std::exp(double{op_.log_rates.as<float>()[head]}) * step);

    std::vector<float*> rows;
    for (int row = 0; row < key_dim; ++row) {
      rows.push_back(state_.at(sequence_, shape_.row_unit(head, row)));
      if (position_ == 0) std::fill_n(rows.back(), shape_.value_dim, 0.0f);
    }
    std::vector<double> read(shape_.value_dim);
    for (int column = 0; column < shape_.value_dim; ++column) {
      double recalled = 0;
      for (int row = 0; row < key_dim; ++row) recalled += key[row] * decay * rows[row][column];
      const double delta = beta * (value[column] - recalled);
      for (int row = 0; row < key_dim; ++row) {
        rows[row][column] = static_cast<float>(decay * rows[row][column] + key[row] * delta);
        read[column] += query[row] * rows[row][column];
      }
      read[column] /= std::sqrt(key_dim);
    }
    return read;
  }

  const DeltaNet& op_;
  const DeltaNetShape& shape_;
  StateUnits state_;
  int sequence_, position_;
  const float* input_;
};

}  // namespace

void run(const DeltaNet& op) {
  for (int index = 0; index < op.batch.sequences.rows; ++index) {
    const BatchSequence& sequence = *op.batch.sequences.row<BatchSequence>(index);
    for (int offset = 0; offset < sequence.token_count; ++offset) {
      float* out = op.out.row<float>(sequence.first_token + offset);
      if (sequence.slot == kPadding) {
        std::fill_n(out, op.out.columns, 0.0f);
      } else {
        Token(op, index, sequence.start + offset, op.inputs.row<float>(sequence.first_token + offset)).run(out);
      }
    }
  }
}

}  // namespace turbo::reference
