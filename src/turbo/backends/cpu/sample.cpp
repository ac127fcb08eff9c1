#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <numeric>

#include "turbo/backends/cpu/launch.h"
#include "turbo/ops/slots.h"

namespace turbo::cpu {
namespace {

// Keeps the `count` largest logits, the lowest ids among equals, in a heap with the worst on top.
void find_best(const float* logits, int tokens, int count, TokenLogprob* best) {
  const auto better = [](const TokenLogprob& a, const TokenLogprob& b) {
    return a.logprob != b.logprob ? a.logprob > b.logprob : a.token < b.token;
  };
  for (int token = 0; token < count; ++token) best[token] = {token, logits[token]};
  std::make_heap(best, best + count, better);
  for (int token = count; token < tokens; ++token) {
    if (logits[token] <= best->logprob) continue;
    std::pop_heap(best, best + count, better);
    best[count - 1] = {token, logits[token]};
    std::push_heap(best, best + count, better);
  }
}

constexpr int kBucketBits = 12;  // a bucket is an eighth of an octave
constexpr int kBuckets = 1 << kBucketBits;

// Larger values lie in higher buckets.
int bucket_of(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return static_cast<int>((bits >> 31 ? ~bits : bits | 0x80000000) >> (32 - kBucketBits));
}

// Takes values, the largest first and at least one, until their measures add up to goal(the sum of all measures), and
// returns the last. A histogram finds its bucket, so only that is sorted, in `spare`.
template <class Measure, class Goal>
float last_needed(const float* x, int tokens, float* spare, Measure measure, Goal goal) {
  double histogram[kBuckets] = {};
  for (int token = 0; token < tokens; ++token) histogram[bucket_of(x[token])] += measure(x[token]);
  const double wanted = goal(std::accumulate(histogram, histogram + kBuckets, 0.0));

  double taken = 0;
  int bucket = kBuckets - 1;
  for (; bucket > 0 && (histogram[bucket] == 0 || taken + histogram[bucket] < wanted); --bucket) {
    taken += histogram[bucket];
  }
  float* end = std::copy_if(x, x + tokens, spare, [&](float value) { return bucket_of(value) == bucket; });
  std::sort(spare, end, std::greater<>());
  float last = -INFINITY;
  for (const float* value = spare; value != end; ++value) {
    last = *value;
    taken += measure(last);
    if (taken >= wanted) break;
  }
  return last;
}

// It ranks logits, because at a high temperature their weights would round to ties.
void keep_top_k(int top_k, float* logits, int tokens, float* spare) {
  const float least = last_needed(logits, tokens, spare, [](float) { return 1.0; }, [&](double) { return top_k; });
  for (int token = 0; token < tokens; ++token) logits[token] = logits[token] >= least ? logits[token] : -INFINITY;
}

float least_of_top_p(float top_p, const float* weights, int tokens, float* spare) {
  return last_needed(
      weights, tokens, spare, [](float weight) { return weight; }, [&](double total) { return top_p * total; });
}

int32_t race(const SampleRow& row, int32_t position, const float* weights, int tokens, float floor) {
  int32_t winner = kNothingAllowed;
  float record = 0;
  for (int token = 0; token < tokens; ++token) {
    if (!(weights[token] >= floor)) continue;
    const float uniform = race_uniform(row, position, token);
    if (weights[token] / uniform <= record) continue;  // -log1p(-u) >= u, so few need the logarithm
    const float score = weights[token] / -std::log1p(-uniform);
    if (score > record) {
      record = score;
      winner = token;
    }
  }
  return winner;
}

// scratch: [kSampleScratchRows, vocabulary]
int32_t choose(const Kernels& kernels, const Sample& op, const SampleRow& row, const SampleSite& site,
               const float* logits, float* scratch) {
  const int tokens = op.token_limit;
  const int32_t position = site.position;
  float* x = scratch;
  if (row.penalized()) {
    const uint16_t* counts = op.counts.row<uint16_t>(site.slot);
    for (int token = 0; token < tokens; ++token) x[token] = penalize(logits[token], counts[token], row);
    for (int i = 0; i < site.draft_count; ++i) {
      const int32_t token = site.drafts[i];
      if (token >= 0 && token < tokens) x[token] = penalize(logits[token], seen_at(site, token, counts[token]), row);
    }
  } else {
    std::copy_n(logits, tokens, x);
  }
  for (int i = 0; i < row.bias_count; ++i) {
    const TokenBias& bias = op.biases.as<TokenBias>()[row.first_bias + i];
    if (bias.token >= tokens) continue;
    x[bias.token] = position < bias.until || bias.bias == -INFINITY ? -INFINITY : x[bias.token] + bias.bias;
  }
  if (row.mask != kNoMask) {
    const uint32_t* mask = op.masks.row<uint32_t>(row.mask);
    for (int token = 0; token < tokens; ++token) x[token] = allows(mask, token) ? x[token] : -INFINITY;
  }

  const float largest = kernels.largest(x, tokens);
  if (largest == -INFINITY) return kNothingAllowed;
  if (row.temperature == 0) return static_cast<int32_t>(std::find(x, x + tokens, largest) - x);

  float* spare = scratch + op.logits.columns;
  if (row.top_k > 0 && row.top_k < tokens) keep_top_k(row.top_k, x, tokens, spare);
  kernels.weigh(x, tokens, largest, row.temperature);
  float floor = std::max(row.min_p, std::numeric_limits<float>::min());
  if (row.top_p < 1) floor = std::max(floor, least_of_top_p(row.top_p, x, tokens, spare));
  return race(row, position, x, tokens, floor);
}

void sample_row(const Kernels& kernels, const Sample& op, int64_t index, float* scratch) {
  const SampleRow& row = op.rows.as<SampleRow>()[index];
  if (row.sequence == kPadding) return;
  const float* logits = op.logits.row<float>(index);
  const float largest = kernels.largest(logits, op.logits.columns);
  const double log_total = std::log(kernels.sum_exp(logits, op.logits.columns, largest));
  const auto logprob = [&](int32_t token) { return static_cast<float>(double{logits[token]} - largest - log_total); };

  const int32_t token =
      std::isnan(log_total) ? kNotFinite : choose(kernels, op, row, SampleSites(op).of(row), logits, scratch);
  op.chosen.as<TokenLogprob>()[index] = {token, token < 0 ? 0 : logprob(token)};
  if (token != kNotFinite && row.logprobs > 0) {
    TokenLogprob* best = op.best.row<TokenLogprob>(index);
    const int count = std::min(row.logprobs, op.token_limit);
    find_best(logits, op.token_limit, count, best);
    for (int i = 0; i < count; ++i) best[i].logprob = logprob(best[i].token);
  }
}

}  // namespace

void launch(const Resources& cpu, const Sample& op) {
  // A task is a share of the scratch buffer, and takes rows until there are none.
  const int64_t share = kSampleScratchRows * op.logits.columns;
  const int64_t shares = cpu.scratch.bytes() / (share * size_of(DType::f32));
  std::atomic<int64_t> next{0};
  cpu.pool.run(std::min({shares, op.logits.rows, int64_t{cpu.pool.threads()}}), [&](int64_t task) {
    for (int64_t index; (index = next++) < op.logits.rows;) {
      sample_row(cpu.kernels, op, index, cpu.scratch.as<float>() + task * share);
    }
  });
}

}  // namespace turbo::cpu
