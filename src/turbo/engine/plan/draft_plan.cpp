#include "turbo/engine/plan/draft_plan.h"

#include <algorithm>

#include "turbo/core/error.h"
#include "turbo/ops/batch.h"

namespace turbo {
namespace {

constexpr int kMtpDrafts = 3;
// By here any device is short of arithmetic, and a draft costs as much as a token that is certain.
constexpr int kMostTokens = 128;

// On the high side, since too few drafts lose only a little gain. Quantised weights are read sooner, and take no less
// arithmetic. With experts, each token also brings weights of its own.
double token_cost(const ModelSpec& spec, BackendKind kind) {
  const FeedForwardSpec& feed_forward = spec.layers.back().feed_forward;
  const bool card = kind == BackendKind::cuda;
  if (feed_forward.experts) return card ? 0.25 : 0.5;
  if (feed_forward.down.format.quantized()) return card ? 0.02 : 0.3;
  return card ? 0.01 : 0.15;
}

}  // namespace

DraftPlan plan_drafts(const ModelSpec& spec, BackendKind kind, DraftSource source, std::optional<int> count) {
  const bool mtp = source == DraftSource::mtp;
  require<ModelError>(!mtp || spec.mtp,
                      "speculative: this model has no multi-token-prediction head (the mtp.* tensors ",
                      "of Qwen3.5 and 3.6); \"ngram\" works with any model");
  require(mtp || !spec.mtp, "speculative: the model was opened with its MTP head, but is not to draft with it");
  require(source != DraftSource::none || !count, "speculative_num_draft_tokens needs speculative to be set");

  DraftPlan plan{source};
  plan.token_cost = spec.layers.empty() ? 0 : token_cost(spec, kind);
  if (source == DraftSource::none) return plan;
  plan.most = count.value_or(mtp ? kMtpDrafts : kMaxDrafts);
  plan.fixed = count.has_value();
  require(plan.most >= 1 && plan.most <= kMaxDrafts, "speculative_num_draft_tokens: expected 1 to ", kMaxDrafts,
          ", found ", plan.most);
  return plan;
}

// Only a toy's head comes near the bound, beyond which it would never be tried.
double round_cost(int64_t head_bytes, int64_t step_bytes) {
  return std::min(static_cast<double>(head_bytes) / step_bytes, 0.5);
}

DraftPlan sized_for(DraftPlan plan, int max_batch_size, bool graphs) {
  if (plan.source == DraftSource::none) return plan;
  plan.tokens = std::min(max_batch_size * (plan.most + 1), kMostTokens);
  for (int width = 2; graphs && width < 2 * (plan.most + 1); width *= 2) {
    plan.graph_widths.push_back(std::min(width, plan.most + 1));
  }
  return plan;
}

}  // namespace turbo
