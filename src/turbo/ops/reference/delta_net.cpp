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

using Rows = std::vector<float*>;  // a head's matrix

// S = decay * S + key delta^T
template <class Number>
void update(const Rows& rows, int columns, double decay, const Number* key, const Number* delta) {
  for (size_t row = 0; row < rows.size(); ++row) {
    for (int column = 0; column < columns; ++column) {
      rows[row][column] = static_cast<float>(decay * rows[row][column] + double{key[row]} * delta[column]);
    }
  }
}

// One token of one sequence.
class Token {
 public:
  // `draft` counts the sequence's drafts from 0, and is negative for any other token.
  Token(const DeltaNet& op, int sequence, int position, int draft, const float* input)
      : op_(op),
        shape_(op.shape),
        state_(op.state, op.batch.states),
        sequence_(sequence),
        position_(position),
        draft_(draft),
        input_(input) {}

  // Applies what the first of the last step's drafts saved.
  void apply_saved(const Rows& rows, int head, int drafts) const {
    for (int draft = 0; draft < drafts; ++draft) {
      update(rows, shape_.value_dim, unit(shape_.decays_unit(head))[draft], unit(shape_.key_unit(head, draft)),
             unit(shape_.delta_unit(head, draft)));
    }
  }

  Rows stored_rows(int head) const {
    Rows rows;
    for (int row = 0; row < shape_.key_dim; ++row) rows.push_back(unit(shape_.row_unit(head, row)));
    return rows;
  }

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
  float* unit(int index) const { return state_.at(sequence_, index); }

  float& history(int position, int channel) const {
    return unit(shape_.history_unit(position, channel))[channel % kStateUnit];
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

    Rows rows = stored_rows(head);
    std::vector<std::vector<float>> copies;  // a draft works on these, brought up to its position
    for (float*& row : rows) {
      if (position_ == 0) std::fill_n(row, shape_.value_dim, 0.0f);
      if (draft_ >= 0) row = copies.emplace_back(row, row + shape_.value_dim).data();
    }
    apply_saved(rows, head, draft_);

    std::vector<double> delta(shape_.value_dim), read(shape_.value_dim);
    for (int column = 0; column < shape_.value_dim; ++column) {
      double recalled = 0;
      for (int row = 0; row < key_dim; ++row) recalled += key[row] * decay * rows[row][column];
      delta[column] = beta * (value[column] - recalled);
    }
    update(rows, shape_.value_dim, decay, key.data(), delta.data());
    if (draft_ >= 0) {
      unit(shape_.decays_unit(head))[draft_] = static_cast<float>(decay);
      std::copy(key.begin(), key.end(), unit(shape_.key_unit(head, draft_)));
      std::copy(delta.begin(), delta.end(), unit(shape_.delta_unit(head, draft_)));
    }
    for (int column = 0; column < shape_.value_dim; ++column) {
      for (int row = 0; row < key_dim; ++row) read[column] += query[row] * rows[row][column];
      read[column] /= std::sqrt(key_dim);
    }
    return read;
  }

  const DeltaNet& op_;
  const DeltaNetShape& shape_;
  StateUnits state_;
  int sequence_, position_, draft_;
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
        continue;
      }
      const Token token(op, index, sequence.start + offset, offset - (sequence.token_count - sequence.drafts),
                        op.inputs.row<float>(sequence.first_token + offset));
      for (int head = 0; offset == 0 && head < op.shape.value_heads; ++head) {
        token.apply_saved(token.stored_rows(head), head, sequence.accepted);
      }
      token.run(out);
    }
  }
}

}  // namespace turbo::reference
