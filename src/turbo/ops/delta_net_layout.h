// The sizes of a Gated DeltaNet layer, and where things lie in its input and its state.
#pragma once

#include "turbo/ops/state_layout.h"

namespace turbo {

inline constexpr int kConvolutionTaps = 4;
inline constexpr int kMaxDeltaNetDim = kStateUnit;
inline constexpr float kKeyNormEpsilon = 1e-6f;  // added to the squared length of a query or key

struct DeltaNetShape {
  int key_heads = 0;    // of queries too
  int value_heads = 0;  // value head h reads key head h / group()
  int key_dim = 0;      // multiples of 8, up to kMaxDeltaNetDim
  int value_dim = 0;
  int drafts = 0;  // the most that a step verifies for a sequence, and so that its state has room for

  TURBO_HOST_DEVICE int group() const { return value_heads / key_heads; }
  TURBO_HOST_DEVICE int key_width() const { return key_heads * key_dim; }
  TURBO_HOST_DEVICE int value_width() const { return value_heads * value_dim; }

  // A token's input is its queries, keys and values, which are the convolution's channels; then the gates of the
  // output; then a beta and a decay for each value head. These give a head's first column.
  TURBO_HOST_DEVICE int query(int key_head) const { return key_head * key_dim; }
  TURBO_HOST_DEVICE int key(int key_head) const { return key_width() + key_head * key_dim; }
  TURBO_HOST_DEVICE int value(int head) const { return 2 * key_width() + head * value_dim; }
  TURBO_HOST_DEVICE int channels() const { return value(value_heads); }
  TURBO_HOST_DEVICE int gate(int head) const { return channels() + head * value_dim; }
  TURBO_HOST_DEVICE int beta(int head) const { return gate(value_heads) + head; }
  TURBO_HOST_DEVICE int decay(int head) const { return beta(value_heads) + head; }
  TURBO_HOST_DEVICE int input_width() const { return round_up(decay(value_heads), 8); }

  // The state is a [key_dim, value_dim] matrix for each value head, a unit to a row; then the convolution's latest
  // inputs, in a ring by position. The ring has room for a step's token and drafts beside the three that they read, so
  // the heads that share a key head need not agree on when it is written.
  TURBO_HOST_DEVICE int row_unit(int head, int row) const { return head * key_dim + row; }
  TURBO_HOST_DEVICE int ring() const { return kConvolutionTaps + drafts; }
  TURBO_HOST_DEVICE int history_unit(int position, int channel) const {
    return value_heads * key_dim + position % ring() * ceil_div(channels(), kStateUnit) + channel / kStateUnit;
  }

  // Last comes what each draft would do to each head's matrix: S = decay * S + key delta^T. One unit has all decays.
  TURBO_HOST_DEVICE int decays_unit(int head) const {
    const int units_a_head = drafts == 0 ? 0 : 1 + 2 * drafts;
    return value_heads * key_dim + ring() * ceil_div(channels(), kStateUnit) + head * units_a_head;
  }
  TURBO_HOST_DEVICE int key_unit(int head, int draft) const { return decays_unit(head) + 1 + 2 * draft; }
  TURBO_HOST_DEVICE int delta_unit(int head, int draft) const { return key_unit(head, draft) + 1; }
  TURBO_HOST_DEVICE int state_units() const { return decays_unit(value_heads); }
};

}  // namespace turbo
