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
  layout.unit_bytes = !format.quantized() && format.dtype == DType::f16 ? 2 : 4;
  if (format.quantized()) {
    layout.zeros_offset = kPanelRows * size_of(format.dtype);
    layout.weights_offset = layout.zeros_offset + (format.zeros ? kPanelRows : 0);
  }
  layout.group_bytes = layout.weights_offset + kPanelRows * layout.group_columns * bits / 8;
  const int64_t groups = format.quantized() ? shape.columns / format.group : 1;
  layout.panel_bytes = round_up(kBiasBytes + groups * layout.group_bytes, kCacheLine);
  return layout;
}

int64_t span_bytes(int64_t stored_dim) { return sizeof(SoftmaxState) + stored_dim * sizeof(float); }

namespace {

// With more sequences than this, there is work for the threads without sharing out each one's spans.
constexpr int64_t kSplitSequences = 4;

int stored_head_dim(int head_dim) { return round_up(head_dim, kPanelRows); }

int64_t matrix_bytes(const MatrixShape& shape) {
  return ceil_div(shape.rows, kPanelRows) * panel_layout(shape).panel_bytes;
}

int64_t scratch_bytes(const OpLimits& limits) {
  const int64_t spans =
      std::min(limits.sequences, kSplitSequences) * limits.heads * ceil_div(limits.context, kSpanTokens);
  const int64_t attention_bytes = spans * span_bytes(round_up(limits.head_dim, kPanelRows));
  const int64_t sample_bytes = std::max(limits.threads, 1) * kSampleScratchRows * limits.vocabulary * sizeof(float);
  const ExpertScratch experts(std::min(limits.tokens, kCpuExpertTokens) * limits.chosen_experts, limits.expert_inputs,
                              limits.expert_width, sizeof(float));
  return std::max({attention_bytes, sample_bytes, experts.bytes, int64_t{1}});
}

}  // namespace
}  // namespace cpu

Footprint cpu_footprint() { return {DType::f32, cpu::stored_head_dim, cpu::matrix_bytes, cpu::scratch_bytes}; }

}  // namespace turbo
