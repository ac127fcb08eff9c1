// What the scheduler hands to the model's side for one step, and what comes back. Host integers only.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "turbo/cache/embedding_store.h"
#include "turbo/engine/tiles.h"
#include "turbo/models/vision_work.h"
#include "turbo/ops/batch.h"
#include "turbo/ops/sampling.h"

namespace turbo {

// The tokens that one sample may choose: [mask_words(token_limit)].
using TokenMask = std::vector<uint32_t>;

struct SamplingParams {
  // The executor fills in `sequence`, `first_bias`, `bias_count`, `mask` and `drafts`.
  SampleRow row = kGreedyRow;
  std::vector<TokenBias> biases;
};

struct StepSequence {
  int slot = 0;
  int start = 0;                // the position of its first token; at most this, if it has drafts in flight
  std::vector<int32_t> tokens;  // empty: one token, which the previous step leaves on the device with its position
  std::vector<int32_t> pages;   // enough for all positions up to its last token, and for its rounds
  std::vector<int32_t> state;   // the Plan::state_blocks blocks of its recurrent state
  // Those of `tokens` whose embeddings are an image's, from the table where these wait.
  std::vector<EmbeddingRun> embeddings{};
  // One for each token, but the last stands for all that follow, and none for zeros.
  std::vector<RopeShift> rope_shifts{};
  // Guesses at what follows a token that is on the device. kFromSlot stands for one that the last step's rounds made.
  std::vector<int32_t> drafts{};
  bool drafting = false;   // it takes part in the step's rounds
  int32_t next_token = 0;  // after `tokens`, if that is not sampled; the MTP head reads it
  // Set if its last token is followed by a sample. With drafts, so is each of its tokens.
  std::shared_ptr<const SamplingParams> sampling;
  std::vector<TokenMask> masks;  // one for each sample, or none
  // For a penalized sequence's first sample in this slot: all its tokens so far, from which its counts are made.
  // Those of images are kPadding.
  std::vector<int32_t> history;
  int prompt_length = 0;
  // If set, [tokens, vocabulary] floats of host memory for the logits of every token.
  float* logits = nullptr;

  bool decodes() const { return tokens.size() <= 1; }  // as Batch has it
  int token_count() const { return static_cast<int>(tokens.empty() ? 1 + drafts.size() : tokens.size()); }
};

// The vision encoder's part of a step, which runs before the decoder's. Work on some tiles may span several steps, and
// is abandoned when work on others begins.
struct Encoding {
  ImageShape shape;
  Range pieces;                                       // of that shape's VisionWork
  std::vector<std::shared_ptr<const Pixels>> pixels;  // of each tile, with the first piece
  std::vector<EmbeddingRun> rows;                     // where the embeddings of all its tokens go

  explicit operator bool() const { return pieces.count > 0; }
};

struct Step {
  std::vector<StepSequence> sequences;  // in any order
  std::vector<int32_t> freed_pages;     // since the last step; with checks on they are filled with NaN first
  // Of recurrent states: from snapshots before the model runs, and to snapshots after it. Each has at most one state
  // for each batch slot, and no block in it is both a source and a target.
  std::vector<BlockCopy> restores{}, saves{};
  Encoding encoding{};
  // Of the MTP head, at the end. Rounds and drafts are only for a step whose sequences have no `tokens`.
  int rounds = 0;
};

// Ids are as the device gave them. The scheduler checks them, so that a bad one fails only its own request.
struct SequenceResult {
  // None, or the drafts that were accepted and then one more, which may be kNotFinite or kNothingAllowed.
  std::vector<TokenLogprob> tokens;
  std::vector<std::vector<TokenLogprob>> best;  // for each of `tokens`, best first, if logprobs were asked for
  std::vector<int32_t> drafts{};                // what the rounds made, for a sequence with masks
};

using StepResult = std::vector<SequenceResult>;  // in the order of Step::sequences

// Runs steps in order. One thread drives it, which need not be the one that made it.
// After it has thrown, it can only be destroyed.
class Executor {
 public:
  virtual ~Executor() = default;
  // Enqueues a step. At most Plan::steps_in_flight may be unfinished.
  virtual void launch(const Step& step) = 0;
  // Waits for the oldest unfinished step.
  virtual StepResult finish() = 0;
  // Called by another thread while `launch` or `finish` hangs, and does not block. It makes that call throw if it can,
  // and returns what it knows of the cause, to follow a message.
  virtual std::string abandon() { return ""; }
};

}  // namespace turbo
