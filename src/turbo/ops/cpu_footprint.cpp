#include <algorithm>

#include "turbo/core/math.h"
#include "turbo/ops/cpu_layout.h"
#include "turbo/ops/experts.h"
#include "turbo/ops/footprint.h"

namespace turbo {
namespace cpu {

PanelLayout panel_layout(const MatrixShape& shape) {
  constexpr int64_t kCacheLine = 64;
  const MatrixFormat& format = shape.format;
  const int64_t bits = format.quantized() ? format.bits : 8 * size_of(format.dtype);
  PanelLayout layout{};
  layout.format = format;
  layout.columns = shape.columns;
  layout.group_columns = format.quantized() ? format.group : shape.columns;
  layout.unit_bytes = format.fp8 ? 1 : !format.quantized() && format.dtype == DType::f16 ? 2 : 4;
  if (format.quantized()) {
    layout.zeros_offset = kPanelRows * size_of(format.dtype);
    layout.weights_offset = layout.zeros_offset + (format.zeros ? kPanelRows : 0);
  }
  layout.group_bytes = layout.weights_offset + kPanelRows * layout.group_columns * bits / 8;
  layout.slice_bytes = layout.group_bytes * kSliceColumns / layout.group_columns;
  const int64_t groups = format.quantized() ? shape.columns / format.group : 1;
  layout.panel_bytes = round_up(kBiasBytes + groups * layout.group_bytes, kCacheLine);
  return layout;
}

int64_t staged_bytes(int64_t tokens, int64_t columns) {
  return tokens * ceil_div(columns, kSliceColumns) * kInputFloats * sizeof(float);
}

int64_t span_bytes(int64_t stored_dim) { return sizeof(SoftmaxState) + stored_dim * sizeof(float); }

namespace {

// With more tokens than this, there is work for the threads without sharing out each one's spans.
constexpr int64_t kSplitTokens = 8;

int stored_head_dim(int head_dim) { return round_up(head_dim, kPanelRows); }

int64_t matrix_bytes(const MatrixShape& shape) {
  return round_up(shape.rows, kMatrixRows) / kPanelRows * panel_layout(shape).panel_bytes;
}

int64_t scratch_bytes(const OpLimits& limits) {
  const int64_t spans = std::min(limits.tokens, kSplitTokens) * limits.heads * ceil_div(limits.context, kSpanTokens);
  const int64_t attention_bytes = spans * span_bytes(round_up(limits.head_dim, kPanelRows));
  const int64_t sample_bytes = std::max(limits.threads, 1) * kSampleScratchRows * limits.vocabulary * sizeof(float);
  const int64_t linear_bytes = staged_bytes(std::min<int64_t>(limits.tokens, kBlockTokens), limits.matrix_columns);
  const int64_t slots = std::min(limits.tokens, kCpuExpertTokens) * limits.chosen_experts;
  const int64_t expert_bytes = ExpertScratch(slots, limits.expert_inputs, limits.expert_width, sizeof(float)).bytes +
                               staged_bytes(slots, std::max(limits.expert_inputs, limits.expert_width));
  return std::max({attention_bytes, sample_bytes, linear_bytes, expert_bytes, int64_t{1}});
}

}  // namespace
}  // namespace cpu

Footprint cpu_footprint() { return {DType::f32, cpu::stored_head_dim, cpu::matrix_bytes, cpu::scratch_bytes}; }

}  // namespace turbo
