#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "turbo/ops/reference/kernels.h"

namespace turbo::reference {
namespace {

constexpr float kBanned = -std::numeric_limits<float>::infinity();

struct Candidate {
  int32_t token;
  float score;
};

// The tokens that are not banned: the highest score first, and the lowest id among equals.
std::vector<Candidate> ranked(const std::vector<float>& scores) {
  std::vector<Candidate> candidates;
  for (size_t token = 0; token < scores.size(); ++token) {
    if (scores[token] != kBanned) candidates.push_back({static_cast<int32_t>(token), scores[token]});
  }
  std::stable_sort(candidates.begin(), candidates.end(),
                   [](const Candidate& a, const Candidate& b) { return a.score > b.score; });
  return candidates;
}

// Keeps the first `count`, and all that tie with the last of them.
void keep(std::vector<Candidate>& candidates, size_t count) {
  while (count < candidates.size() && candidates[count].score == candidates[count - 1].score) ++count;
  candidates.resize(std::min(count, candidates.size()));
}

int32_t choose(const std::vector<float>& scores, const SampleRow& row, int32_t position) {
  std::vector<Candidate> candidates = ranked(scores);
  if (candidates.empty()) return kNothingAllowed;
  if (row.temperature == 0) return candidates[0].token;

  // A tiny repetition penalty can make the largest score infinite.
  const double largest = candidates[0].score;
  const auto weight = [&](const Candidate& candidate) {
    return candidate.score == largest ? 1 : std::exp((candidate.score - largest) / row.temperature);
  };
  if (row.top_k > 0) keep(candidates, row.top_k);
  if (row.top_p < 1) {
    double total = 0;
    for (const Candidate& candidate : candidates) total += weight(candidate);
    size_t count = 1;
    for (double held = 1; held < row.top_p * total && count < candidates.size();) held += weight(candidates[count++]);
    keep(candidates, count);
  }

  int32_t winner = candidates[0].token;
  double fastest = 0;
  for (const Candidate& candidate : candidates) {
    if (weight(candidate) < row.min_p) break;
    const double speed = weight(candidate) / -std::log1p(-double{race_uniform(row, position, candidate.token)});
    if (speed > fastest || (speed == fastest && candidate.token < winner)) {
      fastest = speed;
      winner = candidate.token;
    }
  }
  return winner;
}

// The drafts that a row follows.
std::vector<int32_t> drafts_before(const Sample& op, const SampleRow& row, const BatchSequence& sequence) {
  const bool drafting = op.round != kNoRound;
  const int32_t* first =
      drafting ? op.slots.row<SlotState>(sequence.slot)->drafts : op.token_ids.row<int32_t>(sequence.first_token + 1);
  return {first, first + (drafting ? op.round : row.drafts)};
}

// `scores` are the logits below token_limit.
void adjust(const Sample& op, const SampleRow& row, int32_t position, std::vector<float>& scores) {
  if (row.penalized()) {
    const BatchSequence& sequence = *op.sequences.row<BatchSequence>(row.sequence);
    const std::vector<int32_t> drafts = drafts_before(op, row, sequence);
    for (int token = 0; token < op.token_limit; ++token) {
      const uint16_t seen = op.counts.row<uint16_t>(sequence.slot)[token];
      const int64_t count = (seen & kCountMask) + std::count(drafts.begin(), drafts.end(), token);
      scores[token] = penalize(scores[token], (seen & kInPrompt) | std::min<int64_t>(count, kCountMask), row);
    }
  }
  for (int32_t i = 0; i < row.bias_count; ++i) {
    const TokenBias& bias = *op.biases.row<TokenBias>(row.first_bias + i);
    if (bias.token >= op.token_limit) continue;
    scores[bias.token] = position < bias.until || bias.bias == kBanned ? kBanned : scores[bias.token] + bias.bias;
  }
  for (int token = 0; row.mask != kNoMask && token < op.token_limit; ++token) {
    if (!allows(op.masks.row<uint32_t>(row.mask), token)) scores[token] = kBanned;
  }
}

TokenLogprob sample_row(const Sample& op, int64_t index, int32_t position) {
  const SampleRow& row = *op.rows.row<SampleRow>(index);
  const float* logits = op.logits.row<float>(index);
  const float* end = logits + op.logits.columns;
  if (!std::all_of(logits, end, [](float logit) { return std::isfinite(logit); })) return {kNotFinite, 0};

  const double largest = *std::max_element(logits, end);
  double total = 0;
  for (const float* logit = logits; logit != end; ++logit) total += std::exp(*logit - largest);
  const auto with_logprob = [&](int32_t token) {
    return TokenLogprob{token, token < 0 ? 0 : static_cast<float>(logits[token] - largest - std::log(total))};
  };

  std::vector<float> scores(logits, logits + op.token_limit);
  if (row.logprobs > 0) {
    const std::vector<Candidate> best = ranked(scores);
    for (int i = 0; i < std::min(row.logprobs, op.token_limit); ++i) {
      op.best.row<TokenLogprob>(index)[i] = with_logprob(best[i].token);
    }
  }
  adjust(op, row, position, scores);
  return with_logprob(choose(scores, row, position));
}

}  // namespace

void run(const Sample& op) {
  for (int64_t index = 0; index < op.rows.rows; ++index) {
    const SampleRow& row = *op.rows.row<SampleRow>(index);
    if (row.sequence == kPadding) continue;
    const BatchSequence& sequence = *op.sequences.row<BatchSequence>(row.sequence);
    const int32_t followed = op.round != kNoRound ? 2 : sequence.token_count - sequence.drafts + row.drafts;
    *op.chosen.row<TokenLogprob>(index) = sample_row(op, index, sequence.start + followed);
  }
}

}  // namespace turbo::reference
