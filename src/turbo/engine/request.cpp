#include "turbo/engine/request.h"

#include <sys/mman.h>

#include <algorithm>
#include <bitset>
#include <cmath>

#include "turbo/core/error.h"

namespace turbo {
namespace {

// The sampler works in fp32. Between these, a value survives being narrowed, and then scaling a logit or a count.
constexpr double kSmallest = 1e-30;
constexpr double kLargest = 1e30;

constexpr size_t kMaxSnapshotPoints = 8;  // each ends a prefill chunk

float within(const char* field, double value, double low, double high) {
  require<RequestError>(value >= low && value <= high, field, ": expected a number from ", low, " to ", high,
                        ", found ", value);
  return static_cast<float>(value);
}

// A count, of which more than `cap` means the same as `cap`.
int capped(const char* field, int64_t value, int cap) {
  require<RequestError>(value >= 0, field, ": expected 0 or more, found ", value);
  return static_cast<int>(std::min<int64_t>(value, cap));
}

int32_t token_id(const char* field, int64_t id, const Vocabulary& vocabulary) {
  require<RequestError>(id >= 0 && id < vocabulary.size, field, ": token id ", id, " is outside the vocabulary of ",
                        vocabulary.size, " tokens");
  return static_cast<int32_t>(id);
}

std::vector<int32_t> token_ids(const char* field, const std::vector<int64_t>& ids, const Vocabulary& vocabulary) {
  std::vector<int32_t> checked;
  checked.reserve(ids.size());
  for (const int64_t id : ids) checked.push_back(token_id(field, id, vocabulary));
  return checked;
}

SampleRow sample_row(const Request& request, const Vocabulary& vocabulary) {
  SampleRow row = kGreedyRow;
  const double temperature = request.temperature;
  require<RequestError>(temperature == 0 || (temperature >= kSmallest && temperature <= kLargest),
                        "temperature: expected 0, or a number from ", kSmallest, " to ", kLargest, ", found ",
                        temperature);
  row.temperature = static_cast<float>(temperature);
  const int top_k = capped("top_k", request.top_k, vocabulary.token_limit);
  row.top_k = top_k == vocabulary.token_limit ? 0 : top_k;
  row.top_p = within("top_p", request.top_p, kSmallest, 1);
  row.min_p = within("min_p", request.min_p, 0, 1);
  row.repetition_penalty = within("repetition_penalty", request.repetition_penalty, kSmallest, kLargest);
  row.presence_penalty = within("presence_penalty", request.presence_penalty, -kLargest, kLargest);
  row.frequency_penalty = within("frequency_penalty", request.frequency_penalty, -kLargest, kLargest);
  row.seed_low = static_cast<uint32_t>(request.seed);
  row.seed_high = static_cast<uint32_t>(request.seed >> 32);
  const int64_t logprobs = request.logprobs.value_or(0);
  require<RequestError>(logprobs >= 0 && logprobs <= kMaxLogprobs, "logprobs: expected 0 to ", kMaxLogprobs, ", found ",
                        logprobs);
  row.logprobs = static_cast<int32_t>(logprobs);
  return row;
}

// The logit biases, and a ban on each stop id until the minimum length is reached.
std::vector<TokenBias> token_biases(const Request& request, const Job& job, const Vocabulary& vocabulary) {
  std::map<int32_t, TokenBias> by_token;
  for (const auto& [id, bias] : request.logit_bias) {
    const int32_t token = token_id("logit_bias", id, vocabulary);
    const bool ban = std::isinf(bias) && bias < 0;
    const double lowest = std::numeric_limits<float>::lowest();
    by_token[token] = {token, ban ? -INFINITY : within("logit_bias", bias, lowest, kLargest), 0};
  }
  if (const int minimum = capped("min_new_tokens", request.min_new_tokens, job.max_new_tokens); minimum > 0) {
    for (const int32_t token : job.stop_ids) {
      by_token[token].token = token;
      by_token[token].until = static_cast<int32_t>(job.prompt.size()) + minimum;
    }
  }
  require<RequestError>(by_token.size() <= kMaxTokenBiases, "logit_bias: at most ", kMaxTokenBiases,
                        " tokens may be biased or banned, found ", by_token.size());
  std::vector<TokenBias> biases;
  for (const auto& [token, bias] : by_token) biases.push_back(bias);
  return biases;
}

std::vector<int> snapshot_points(const Request& request) {
  const auto length = static_cast<int64_t>(request.prompt.size());
  require<RequestError>(request.snapshot_points.size() <= kMaxSnapshotPoints, "snapshot_points: expected at most ",
                        kMaxSnapshotPoints, ", found ", request.snapshot_points.size());
  std::vector<int> points;
  for (const int64_t point : request.snapshot_points) {
    require<RequestError>(point >= 0 && point <= length, "snapshot_points: expected 0 to ", length, ", found ", point);
    points.push_back(static_cast<int>(point));
  }
  std::sort(points.begin(), points.end());
  return points;
}

// Mapped, so that it takes no memory while its request waits, and goes back to the system afterwards.
Logits allocate_logits(int64_t tokens, int64_t vocabulary) {
  Logits logits{nullptr, tokens, vocabulary};
  const int64_t bytes = logits.bytes();
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require<OutOfMemoryError>(data != MAP_FAILED, "the logits of ", tokens, " tokens need ", format_bytes(bytes),
                            " of host memory, which the system refused");
  logits.values.reset(static_cast<float*>(data), [bytes](float* values) { munmap(values, bytes); });
  return logits;
}

}  // namespace

Job make_job(const Request& request, const Vocabulary& vocabulary, int session_len,
             const std::optional<ImagePlan>& images) {
  const auto length = static_cast<int64_t>(request.prompt.size());
  require<RequestError>(length > 0, "the prompt is empty");
  require<RequestError>(length + (request.logits ? 0 : 1) <= session_len, "the prompt is too long: it has ", length,
                        " tokens, and session_len is ", session_len, request.logits ? "" : ", the answer included");
  Job job;
  job.prompt = token_ids("prompt", request.prompt, vocabulary);
  job.tiles = PromptTiles(request.tiles, static_cast<int>(length), images);
  if (request.logits) {
    job.logits = allocate_logits(length, vocabulary.size);
    return job;
  }
  job.max_new_tokens = capped("max_new_tokens", request.max_new_tokens, session_len - static_cast<int>(length));
  job.stop_ids = token_ids("stop_ids", request.stop_ids, vocabulary);
  std::sort(job.stop_ids.begin(), job.stop_ids.end());
  job.sampling = std::make_shared<SamplingParams>(
      SamplingParams{sample_row(request, vocabulary), token_biases(request, job, vocabulary)});
  job.snapshot_points = snapshot_points(request);
  job.logprobs = request.logprobs.has_value();
  return job;
}

TokenMask make_mask(const uint32_t* words, int64_t count, const Vocabulary& vocabulary) {
  const int64_t needed = mask_words(vocabulary.token_limit);
  require<RequestError>(count >= needed, "mask: expected at least ", needed, " words for ", vocabulary.token_limit,
                        " tokens, found ", count);
  TokenMask mask(words, words + needed);
  mask.back() &= ~0u >> (needed * kMaskWordBits - vocabulary.token_limit);
  return mask;
}

std::shared_ptr<const SamplingParams> sampling_under(const TokenMask& mask,
                                                     std::shared_ptr<const SamplingParams> sampling, int position) {
  const std::vector<TokenBias>& biases = sampling->biases;
  const auto too_early = [position](const TokenBias& bias) { return position < bias.until; };
  if (std::none_of(biases.begin(), biases.end(), too_early)) return sampling;

  int64_t left = 0;
  for (const uint32_t word : mask) left += std::bitset<kMaskWordBits>(word).count();
  for (const TokenBias& bias : biases) {
    const bool masked_in =
        bias.token < static_cast<int64_t>(mask.size()) * kMaskWordBits && allows(mask.data(), bias.token);
    left -= masked_in && (too_early(bias) || bias.bias == -INFINITY);
  }
  if (left > 0) return sampling;
  const auto lifted = std::make_shared<SamplingParams>(*sampling);
  for (TokenBias& bias : lifted->biases) bias.until = 0;
  return lifted;
}

}  // namespace turbo
