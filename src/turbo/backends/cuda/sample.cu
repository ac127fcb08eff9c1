// Sampling in two kernels, whatever the settings, and with no sort.
//
// The first spreads a row over the card: each warp sums up a group of tokens, and runs the race among them. The second
// has a block for each row, and merges those summaries, which settles a row that has no filter. Filters keep the
// tokens above some score, so if the winner is not kept, nor is any token at or below its score, and the race is run
// again among the rest. Those passes skip each group whose best score is too low, which is nearly all of them.
//
// A score is a logit after penalties, biases and the mask. Scores are worked out anew in each pass, and must come out
// the same, so this file is built without fused multiply-adds.
#include <cfloat>

#include "turbo/backends/cuda/kernels.h"
#include "turbo/backends/cuda/reduce.cuh"
#include "turbo/ops/slots.h"

namespace turbo::cuda {
namespace {

constexpr int kPerLane = 8;
constexpr int kGroup = kWarp * kPerLane;  // tokens
constexpr int kSummaryThreads = 256;
constexpr int kRowThreads = 512;
constexpr float kBanned = -INFINITY;
constexpr float kLowest = -FLT_MAX;  // as a floor, it keeps all that is not banned

using GroupValues = float[kPerLane];  // a lane's share of a group

struct Entrant {
  float merit;  // its score when looking for the best token, and its speed in a race
  int32_t token;
  float score;
};

struct Summary {
  float largest_logit;
  float logit_mass;       // the sum of exp(logit - largest_logit), or NaN if a logit is not finite
  float largest_allowed;  // logit, below token_limit
  Entrant best;
  // The rest is for rows with a temperature, and takes the group's own best to have weight 1.
  float mass;
  Entrant winner;
};

struct Tables {
  const float* logits;
  int64_t stride;
  int vocabulary, token_limit, groups, mask_words;
  const SampleRow* rows;
  const TokenBias* biases;
  const uint32_t* masks;
  SampleSites sites;
  const uint16_t* counts;
  TokenLogprob* chosen;
  TokenLogprob* best;
  Summary* summaries;  // [rows, groups]
};

struct Better {
  __device__ Entrant operator()(Entrant a, Entrant b) const {
    return b.merit > a.merit || (b.merit == a.merit && b.token < a.token) ? b : a;
  }
};
struct Plus {
  __device__ float operator()(float a, float b) const { return a + b; }
};
struct Larger {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

__device__ int lane() { return threadIdx.x % kWarp; }
__device__ int token_at(int group, int i) { return group * kGroup + i * kWarp + lane(); }
__device__ float just_above(float value) { return nextafterf(value, INFINITY); }

struct Row {
  __device__ Row(const Tables& tables, int index) : settings(tables.rows[index]), site(tables.sites.of(settings)) {
    token_limit = tables.token_limit;
    groups = tables.groups;
    logits = tables.logits + index * tables.stride;
    biases = tables.biases + settings.first_bias;
    mask = settings.mask == kNoMask ? nullptr : tables.masks + int64_t{settings.mask} * tables.mask_words;
    counts = settings.penalized() ? tables.counts + int64_t{site.slot} * tables.vocabulary : nullptr;
    summaries = tables.summaries + int64_t{index} * groups;
  }

  // Tokens from `limit` on are banned.
  __device__ void load_logits(int group, int limit, GroupValues& values) const {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) values[i] = token_at(group, i) < limit ? logits[token_at(group, i)] : kBanned;
  }

  // Turns logits into scores. The whole warp calls it.
  __device__ void adjust(int group, GroupValues& values) const {
    if (counts) {
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        const int token = token_at(group, i);
        if (token < token_limit) values[i] = penalize(values[i], seen_at(site, token, counts[token]), settings);
      }
    }
    for (int first = 0; first < settings.bias_count; first += kWarp) {
      const bool here = first + lane() < settings.bias_count && biases[first + lane()].token / kGroup == group;
      for (unsigned pending = __ballot_sync(kAllLanes, here); pending != 0; pending &= pending - 1) {
        const TokenBias bias = biases[first + __ffs(pending) - 1];
        const bool banned = site.position < bias.until || bias.bias == kBanned;
#pragma unroll
        for (int i = 0; i < kPerLane; ++i) {
          if (token_at(group, i) == bias.token) values[i] = banned ? kBanned : values[i] + bias.bias;
        }
      }
    }
    if (mask) {
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        if (token_at(group, i) < token_limit && !allows(mask, token_at(group, i))) values[i] = kBanned;
      }
    }
  }

  // A tiny repetition penalty can make the largest score infinite.
  __device__ float weight(float score, float largest) const {
    return score == largest ? 1 : __expf((score - largest) / settings.temperature);
  }

  __device__ Entrant enter(int32_t token, float score, float weight) const {
    return {weight / -log1pf(-race_uniform(settings, site.position, token)), token, score};
  }

  SampleRow settings;
  SampleSite site;
  int token_limit, groups;
  const float* logits;
  const TokenBias* biases;
  const uint32_t* mask;    // or null
  const uint16_t* counts;  // null unless the row is penalized
  Summary* summaries;
};

// The two orders in which a row's tokens are ranked.
struct ByLogit {
  __device__ static float largest(const Summary& summary) { return summary.largest_allowed; }
  __device__ static void load(const Row& row, int group, GroupValues& values) {
    row.load_logits(group, row.token_limit, values);
  }
};
struct ByScore {
  __device__ static float largest(const Summary& summary) { return summary.best.score; }
  __device__ static void load(const Row& row, int group, GroupValues& values) {
    ByLogit::load(row, group, values);
    row.adjust(group, values);
  }
};

__device__ float largest_of(const GroupValues& values) {
  float largest = kBanned;
#pragma unroll
  for (const float value : values) largest = fmaxf(largest, value);
  return warp_max(largest);
}

// A warp for each group; blockIdx.y is the row.
__global__ void __launch_bounds__(kSummaryThreads) summarize_groups(Tables tables) {
  await_inputs();
  const int group = (blockIdx.x * kSummaryThreads + threadIdx.x) / kWarp;
  if (group >= tables.groups || tables.rows[blockIdx.y].sequence == kPadding) return;
  const Row row(tables, blockIdx.y);
  Summary summary{};

  GroupValues values;
  row.load_logits(group, tables.vocabulary, values);
  summary.largest_logit = largest_of(values);
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (token_at(group, i) >= tables.vocabulary) continue;
    summary.logit_mass += isfinite(values[i]) ? __expf(values[i] - summary.largest_logit) : NAN;
    if (token_at(group, i) >= row.token_limit) values[i] = kBanned;
  }
  summary.logit_mass = warp_sum(summary.logit_mass);
  if (row.settings.logprobs > 0) summary.largest_allowed = largest_of(values);

  row.adjust(group, values);
  summary.best = {kBanned, kNothingAllowed, kBanned};
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) summary.best = Better()(summary.best, {values[i], token_at(group, i), values[i]});
  summary.best = warp_reduce(summary.best, Better());

  if (row.settings.temperature > 0) {
    summary.winner = {0, summary.best.token, summary.best.score};
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (!(values[i] >= kLowest)) continue;
      const float weight = row.weight(values[i], summary.best.score);
      summary.mass += weight;
      summary.winner = Better()(summary.winner, row.enter(token_at(group, i), values[i], weight));
    }
    summary.mass = warp_sum(summary.mass);
    summary.winner = warp_reduce(summary.winner, Better());
  }
  if (lane() == 0) row.summaries[group] = summary;
}

// From here on, a whole block calls each function.

template <class T, class Combine, class Read>
__device__ T merge_groups(const Row& row, T value, Combine combine, Read read) {
  for (int group = threadIdx.x; group < row.groups; group += kRowThreads) {
    value = combine(value, read(row.summaries[group]));
  }
  return block_reduce<kRowThreads>(value, combine);
}

// Some thread calls `visit(token, value)` for each token whose value is at least `floor`.
template <class Order, class Visit>
__device__ void for_tokens_from(const Row& row, float floor, Visit visit) {
  constexpr int kWarps = kRowThreads / kWarp;
  // Likely tokens tend to have low ids, so neighbouring groups go to different warps.
  for (int first = threadIdx.x / kWarp; first < row.groups; first += kRowThreads) {
    const int own = first + lane() * kWarps;
    const bool wanted = own < row.groups && Order::largest(row.summaries[own]) >= floor;
    for (unsigned pending = __ballot_sync(kAllLanes, wanted); pending != 0; pending &= pending - 1) {
      const int group = first + (__ffs(pending) - 1) * kWarps;
      GroupValues values;
      Order::load(row, group, values);
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        if (values[i] >= floor) visit(token_at(group, i), values[i]);
      }
    }
  }
}

// The value of the k-th best token, or kLowest if fewer are allowed.
template <class Order>
__device__ float kth_best(const Row& row, int k) {
  // If k groups reach some value, so do k tokens.
  const float floor = kth_largest<kRowThreads>(k, [&](auto offer) {
    for (int group = threadIdx.x; group < row.groups; group += kRowThreads) {
      offer(fmaxf(Order::largest(row.summaries[group]), kLowest));
    }
  });
  return kth_largest<kRowThreads>(
      k, [&](auto offer) { for_tokens_from<Order>(row, floor, [&](int32_t, float value) { offer(value); }); });
}

__device__ float mass_from(const Row& row, float floor, float largest) {
  float mass = 0;
  for_tokens_from<ByScore>(row, floor, [&](int32_t, float score) { mass += row.weight(score, largest); });
  return block_reduce<kRowThreads>(mass, Plus());
}

// Among the tokens that reach both `floor` and min_p.
__device__ Entrant race_from(const Row& row, float floor, const Entrant& best) {
  Entrant winner{0, best.token, best.score};
  for_tokens_from<ByScore>(row, floor, [&](int32_t token, float score) {
    const float weight = row.weight(score, best.score);
    if (weight >= row.settings.min_p) winner = Better()(winner, row.enter(token, score, weight));
  });
  return block_reduce<kRowThreads>(winner, Better());
}

__device__ int32_t choose(const Row& row) {
  const SampleRow& settings = row.settings;
  const Entrant best = merge_groups(row, Entrant{kBanned, kNothingAllowed, kBanned}, Better(),
                                    [](const Summary& group) { return group.best; });
  if (best.token == kNothingAllowed || !(settings.temperature > 0)) return best.token;

  Entrant winner = merge_groups(row, Entrant{0, best.token, best.score}, Better(), [&](const Summary& group) {
    return Entrant{group.winner.merit * row.weight(group.best.score, best.score), group.winner.token,
                   group.winner.score};
  });
  if (winner.score == best.score) return winner.token;  // every filter keeps the best

  const bool has_top_k = settings.top_k > 0 && settings.top_k < row.token_limit, has_top_p = settings.top_p < 1;
  float floor = has_top_k ? kth_best<ByScore>(row, settings.top_k) : kLowest;
  float total = 0;
  if (has_top_p && has_top_k) {
    total = mass_from(row, floor, best.score);
  } else if (has_top_p) {
    total = merge_groups(row, 0.0f, Plus(),
                         [&](const Summary& group) { return group.mass * row.weight(group.best.score, best.score); });
  }
  const float nucleus = settings.top_p * total;
  if (has_top_p && nucleus <= 1) floor = best.score;

  // Each round drops about half of the mass that is left, or more.
  while (winner.score != best.score) {
    const bool kept = winner.score >= floor && row.weight(winner.score, best.score) >= settings.min_p &&
                      (!has_top_p || mass_from(row, just_above(winner.score), best.score) < nucleus);
    if (kept) break;
    floor = fmaxf(floor, just_above(winner.score));
    winner = race_from(row, floor, best);
  }
  return winner.token;
}

struct LogSoftmax {
  __device__ float operator()(float logit) const { return logit - largest - log_mass; }

  float largest, log_mass;
};

__device__ void report_best(const Row& row, LogSoftmax logprob, TokenLogprob* best) {
  __shared__ int written;
  const int count = min(row.settings.logprobs, row.token_limit);
  if (threadIdx.x == 0) written = 0;  // the barriers in kth_best publish it
  const float floor = kth_best<ByLogit>(row, count);
  // Of the tokens that tie at the floor, the lowest ids get the places that are left.
  const auto priority = [&](int32_t token, float logit) { return logit > floor ? 1 : -static_cast<float>(token); };
  const float lowest_priority = kth_largest<kRowThreads>(count, [&](auto offer) {
    for_tokens_from<ByLogit>(row, floor, [&](int32_t token, float logit) { offer(priority(token, logit)); });
  });
  for_tokens_from<ByLogit>(row, floor, [&](int32_t token, float logit) {
    if (priority(token, logit) >= lowest_priority) best[atomicAdd(&written, 1)] = {token, logprob(logit)};
  });
}

// A block for each row.
__global__ void __launch_bounds__(kRowThreads, 1) sample_rows(Tables tables) {
  await_inputs();
  if (tables.rows[blockIdx.x].sequence == kPadding) return;
  const Row row(tables, blockIdx.x);
  const float largest = merge_groups(row, kBanned, Larger(), [](const Summary& group) { return group.largest_logit; });
  const float mass = merge_groups(row, 0.0f, Plus(), [&](const Summary& group) {
    return group.logit_mass * __expf(group.largest_logit - largest);
  });
  const LogSoftmax logprob{largest, logf(mass)};
  int32_t token = kNotFinite;
  if (isfinite(mass)) {
    if (row.settings.logprobs > 0) report_best(row, logprob, tables.best + int64_t{blockIdx.x} * kMaxLogprobs);
    token = choose(row);
  }

  if (threadIdx.x == 0) tables.chosen[blockIdx.x] = {token, token < 0 ? 0 : logprob(row.logits[token])};
}

}  // namespace

void launch(const Sample& op, const Launcher& launcher) {
  const int rows = static_cast<int>(op.logits.rows), vocabulary = static_cast<int>(op.logits.columns);
  const int groups = ceil_div(vocabulary, kGroup);
  require(int64_t{sizeof(Summary)} * rows * groups <= launcher.scratch_bytes,
          "Sample: the scratch buffer is too small");
  const Tables tables{op.logits.as<float>(),
                      op.logits.stride,
                      vocabulary,
                      op.token_limit,
                      groups,
                      static_cast<int>(op.masks.columns),
                      op.rows.as<SampleRow>(),
                      op.biases.as<TokenBias>(),
                      op.masks.as<uint32_t>(),
                      SampleSites(op),
                      op.counts.as<uint16_t>(),
                      op.chosen.as<TokenLogprob>(),
                      op.best.as<TokenLogprob>(),
                      reinterpret_cast<Summary*>(launcher.scratch)};
  launcher.early("Sample", summarize_groups, dim3(ceil_div(groups * kWarp, kSummaryThreads), rows), kSummaryThreads, 0,
                 tables);
  launcher.early("Sample", sample_rows, rows, kRowThreads, 0, tables);
}

void load_sample_kernels() {
  load_kernel(summarize_groups);
  load_kernel(sample_rows);
}

}  // namespace turbo::cuda
