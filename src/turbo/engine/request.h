// What a caller asks of the engine, and what it hears back.
#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "turbo/engine/step.h"

namespace turbo {

using RequestId = int64_t;  // ascending in the order of arrival

struct Vocabulary {
  int size = 0;         // the model reads ids below this
  int token_limit = 0;  // and samples those below this
};

// The fields are wide, so that a bad value arrives whole and is refused by name.
struct Request {
  std::vector<int64_t> prompt;
  int64_t max_new_tokens = std::numeric_limits<int64_t>::max();  // clamped to what the session has left
  int64_t min_new_tokens = 0;                                    // until then, `stop_ids` are banned
  std::vector<int64_t> stop_ids;
  double temperature = 0;  // 0 for greedy
  int64_t top_k = 0;       // 0 for all
  double top_p = 1;
  double min_p = 0;
  double repetition_penalty = 1;
  double presence_penalty = 0;
  double frequency_penalty = 0;
  uint64_t seed = 0;
  std::map<int64_t, double> logit_bias;  // -infinity bans a token
  std::optional<int64_t> logprobs;       // how many of the best to report beside the chosen one
  bool logits = false;                   // generate nothing, and deliver the prompt's logits
  // For a hybrid model: lengths of the prefixes that later prompts are likely to share. None stands for the whole.
  std::vector<int64_t> snapshot_points;
  std::vector<Tile> tiles;  // of its images, in the order of the prompt
};

struct Logits {
  std::shared_ptr<float> values;  // [tokens, vocabulary] in host memory, or null
  int64_t tokens = 0;
  int64_t vocabulary = 0;

  int64_t bytes() const { return tokens * vocabulary * int64_t{sizeof(float)}; }
};

// A request that has passed the door.
struct Job {
  std::vector<int32_t> prompt;
  PromptTiles tiles;
  int max_new_tokens = 0;
  std::vector<int32_t> stop_ids;  // sorted
  std::shared_ptr<const SamplingParams> sampling;
  std::vector<int> snapshot_points;  // sorted
  bool logprobs = false;
  bool guided = false;  // each sample waits for a mask
  Logits logits;        // if it has values, they are to be filled, and nothing is sampled
};

// Throws RequestError, naming the field, or OutOfMemoryError if the host has no room for the logits.
Job make_job(const Request& request, const Vocabulary& vocabulary, int session_len,
             const std::optional<ImagePlan>& images = std::nullopt);

// Drops the bits from token_limit on. Throws RequestError if there are too few words.
TokenMask make_mask(const uint32_t* words, int64_t count, const Vocabulary& vocabulary);

// What to sample with under a mask: `sampling`, less its minimum length if that bans all that the mask allows.
std::shared_ptr<const SamplingParams> sampling_under(const TokenMask& mask,
                                                     std::shared_ptr<const SamplingParams> sampling, int position);

enum class FinishReason { stop, length, abort, error };

struct Update {
  RequestId request = 0;
  std::vector<int32_t> tokens;  // new since the last update; a stop id comes last, with the finish reason
  std::vector<int32_t> drafts;  // for a guide: what may follow those
  // For each of `tokens`, if they were asked for: the best, best first, and then the chosen one.
  std::vector<std::vector<TokenLogprob>> logprobs;
  int cached_tokens = 0;                      // of the prompt
  double queued_seconds = 0;                  // from `submit` to its first admission; 0 until then
  std::optional<FinishReason> finish_reason;  // on a request's last update
  std::string error;
  bool fault = false;  // the error is the engine's, and not this request's own
  Logits logits;
};

}  // namespace turbo
