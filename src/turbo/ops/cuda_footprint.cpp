#include <algorithm>

#include "turbo/ops/cuda_layout.h"
#include "turbo/ops/experts.h"
#include "turbo/ops/footprint.h"

namespace turbo {
namespace {

int stored_head_dim(int head_dim) { return head_dim <= 64 ? 64 : head_dim <= 128 ? 128 : 256; }

int64_t matrix_bytes(const MatrixShape& shape) { return CudaMatrixLayout(shape).bytes(); }

// Ops run one after another, so they share it: the largest need counts.
int64_t scratch_bytes(const OpLimits& limits) {
  // For the partial sums of split products and split attention, and for weights on their way in.
  const int64_t general = 32 * kMiB;
  const int64_t attention =
      general + limits.sequences * limits.heads * (stored_head_dim(static_cast<int>(limits.head_dim)) + 2) * 4;
  const int64_t sampling = limits.sequences * ceil_div(limits.vocabulary, 256) * 64;  // a summary of each 256 logits
  // A long prefill expands quantised weights to fp16, as many rows at a time as fit.
  const int64_t expanded = limits.tokens > 128 ? std::min(limits.quantized_elements * 2, 256 * kMiB) : 0;
  using Chunks = CudaDeltaNetLayout;
  const int64_t recurrence = std::min<int64_t>(Chunks::chunks(limits.tokens, limits.sequences), Chunks::kRoundChunks) *
                             limits.recurrent_heads * Chunks::kChunkBytes;
  const ExpertScratch experts(std::min(limits.tokens, kCudaExpertTokens) * limits.chosen_experts, limits.expert_inputs,
                              limits.expert_width, size_of(DType::f16));
  return std::max({attention, recurrence, sampling, expanded, experts.bytes});
}

}  // namespace

Footprint cuda_footprint() { return {DType::f16, stored_head_dim, matrix_bytes, scratch_bytes}; }

}  // namespace turbo
