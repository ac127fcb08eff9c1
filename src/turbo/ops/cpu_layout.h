// The layouts that the CPU back end and its footprint agree on. They are the same for every instruction set.
// Kernels include this, so it holds no inline code.
#pragma once

#include <cstdint>

#include "turbo/ops/footprint.h"

namespace turbo::cpu {

// A matrix is cut into panels of this many rows. They lie across the lanes of vectors, so that no sum crosses lanes.
inline constexpr int kPanelRows = 16;
inline constexpr int64_t kBiasBytes = kPanelRows * sizeof(float);

// It is padded to whole pairs of panels.
inline constexpr int kMatrixRows = 2 * kPanelRows;

// A panel is its fp32 biases and then its groups of columns; a dense one has a single group. A group is its scales
// and zeros, if it has them, and then its weights as [units][kPanelRows]. A unit is one fp16 or FP8 weight, or else
// four bytes of a row: one fp32 weight, two bf16, four 8-bit or eight 4-bit. The first half of a unit's integers lie in
// its even fields and the second half in its odd ones, so a mask leaves consecutive columns.
struct PanelLayout {
  MatrixFormat format;
  int64_t columns;
  int64_t group_columns;
  int64_t unit_bytes;
  int64_t zeros_offset;    // within a group
  int64_t weights_offset;  // likewise
  int64_t group_bytes;
  int64_t slice_bytes;  // of kSliceColumns
  int64_t panel_bytes;
};

PanelLayout panel_layout(const MatrixShape& shape);

// A product takes this many tokens and columns at a time, which keeps their inputs in the L2 cache. A slice of the
// columns is a whole number of groups.
inline constexpr int kBlockTokens = 144;
inline constexpr int kSliceColumns = 256;
// From one token's slice to the next. A power of two would put them all in the same few sets of the L1 cache.
inline constexpr int kInputFloats = kSliceColumns + 16;

// The most that tokens' inputs take in the scratch buffer, once they are in the form that a product reads.
int64_t staged_bytes(int64_t tokens, int64_t columns);

// Attention takes a softmax over each span of this many positions, and merges the spans in order.
inline constexpr int kSpanTokens = 256;

// What one head of one token has gathered from some spans.
struct SoftmaxState {
  float largest;  // score
  float total;    // of the weights exp(score - largest); 0 if it has seen no position
};

// A state and its weighted sum of values, as the scratch buffer holds them when threads share out a query's spans.
int64_t span_bytes(int64_t stored_dim);

// Sampling keeps this many rows of fp32, as wide as the vocabulary, for each thread.
inline constexpr int kSampleScratchRows = 2;

}  // namespace turbo::cpu
