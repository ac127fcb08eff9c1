#include "turbo/engine/plan/image_plan.h"

#include <algorithm>

#include "turbo/ops/kv_layout.h"

namespace turbo {
namespace {

constexpr int kMaxBatchTiles = 16;
// Beside a batch, the table keeps as much again for later prompts, within these.
constexpr int kLeastKeptTokens = 1024, kMostKeptTokens = 4096;

// Of the products with weights.
int64_t multiply_adds_a_token(const ModelSpec& spec) {
  int64_t total = 0;
  for (const auto& [mixer, feed_forward] : spec.layers) {
    for (const MixerMatrix& matrix : matrices_of(mixer, spec.hidden)) total += matrix.rows * matrix.columns;
    const auto& experts = feed_forward.experts;
    total += 3 * (feed_forward.width + (experts ? int64_t{experts->chosen} * experts->width : 0)) * spec.hidden;
  }
  return total;
}

}  // namespace

int64_t ImagePlan::batch_rows() const {
  const int most_tiles = batch_tokens / std::max(fixed_tile_tokens(encoder), 1);
  return int64_t{batch_tokens} * encoder.merge * encoder.merge + (encoder.class_token ? most_tiles : 0);
}

int fixed_tile_tokens(const VisionSpec& encoder) { return tokens_per_tile(encoder, {1, encoder.tile, encoder.tile}); }

ImagePlan plan_images(const ModelSpec& spec, int tile_tokens, int prefill_chunk) {
  ImagePlan plan{*spec.vision, tile_tokens, tile_tokens};
  if (const int fixed = fixed_tile_tokens(plan.encoder)) {
    plan.tile_tokens = fixed;
    plan.batch_tokens = fixed * std::clamp(prefill_chunk / fixed, 1, kMaxBatchTiles);
  }
  const int kept = std::clamp(plan.batch_tokens, kLeastKeptTokens, kMostKeptTokens);
  plan.stored_tokens = round_up(plan.batch_tokens + kept, kPageTokens);
  plan.token_cost = multiply_adds_a_token(spec);
  plan.multimodal_rope = spec.rope.sections.any();
  return plan;
}

}  // namespace turbo
