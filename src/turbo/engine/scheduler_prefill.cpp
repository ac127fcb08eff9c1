// The part of the scheduler that shares a step's budget among prompts and the encoding of their images.
#include <algorithm>

#include "turbo/core/math.h"
#include "turbo/engine/scheduler.h"

namespace turbo {
namespace {

// About the depth at which a token's attention costs as much as its products with the weights.
constexpr int kCostDoublingDepth = 32768;

// What is left of a prompt, and how much of that goes in this step.
struct Prefill {
  int start = 0;
  int remaining = 0;
  int reach = 0;  // the longest chunk
  int chunk = 0;

  // A budget is in tokens at depth 0. Deeper ones cost more, so chunks shrink and a step's time stays bounded.
  int64_t token_cost() const { return 1 + start / kCostDoublingDepth; }
  // Lengthens the chunk, and returns what that cost.
  int64_t spend(int64_t budget) {
    const int64_t tokens = std::min<int64_t>(reach - chunk, ceil_div(budget, token_cost()));
    chunk += static_cast<int>(tokens);
    return std::min(budget, tokens * token_cost());
  }
};

// While others decode, each prompt adds at most a small chunk to the step. So one long prompt barely holds up a
// stream, and yet a burst of prompts goes through in full steps.
int64_t busy_budget(const std::vector<Prefill>& prefills, int64_t chunk) {
  int64_t budget = 0;
  for (const Prefill& prefill : prefills) budget += std::min(prefill.reach * prefill.token_cost(), chunk);
  return budget;
}

// Oldest first, except that prompts much shorter than the oldest may overtake it with up to half of the budget.
void choose_chunks(std::vector<Prefill>& prefills, int64_t budget) {
  int64_t overtaking = 0;
  for (Prefill& prefill : prefills) {
    if (prefill.remaining <= prefills.front().remaining / 2) overtaking += prefill.spend(budget / 2 - overtaking);
  }
  budget -= overtaking;
  for (Prefill& prefill : prefills) budget -= prefill.spend(budget);
}

}  // namespace

void Scheduler::add_prefills(Step& step, Flight& flight) {
  std::vector<Sequence*> sequences;
  std::vector<TileScheduler::Reader> readers;
  bool busy = false;  // a stream that sits this step out for its mask waits for it as much as one that is in it
  for (auto& [id, sequence] : running_) {
    busy |= sequence.will_decode();
    if (!sequence.prefilling()) continue;
    skip_cached_prefix(sequence);
    if (sequence.source) add_restore(sequence, step, flight);
    sequences.push_back(&sequence);
    readers.push_back(sequence.reader());
  }
  // The encoder takes up to half of a chunk, so that neither images nor text keep the other waiting.
  const int64_t share = (busy ? plan_.busy_prefill_chunk : plan_.prefill_chunk) / 2;
  const int64_t encoded = std::min(tiles_.schedule(readers, share, step.encoding), share);

  std::vector<Prefill> prefills;
  for (const Sequence* sequence : sequences) {
    prefills.push_back({sequence->scheduled, sequence->length() - sequence->scheduled, reach_of(*sequence)});
  }
  const int64_t decoding = step.sequences.size();
  int64_t budget = std::min(plan_.prefill_chunk - encoded, plan_.step_tokens - decoding);
  if (busy) budget = std::min(budget, busy_budget(prefills, plan_.busy_prefill_chunk - encoded));
  choose_chunks(prefills, budget);
  for (size_t i = 0; i < prefills.size(); ++i) {
    if (prefills[i].chunk > 0) add_chunk(*sequences[i], prefills[i].chunk, step, flight);
  }
}

// A chunk ends where a snapshot is to be taken, and before a tile that has not been encoded.
int Scheduler::reach_of(const Sequence& sequence) const {
  const int start = sequence.scheduled, end = std::min(sequence.length(), sequence.points.after(start));
  const int ready = tiles_.ready_until(sequence.reader(), end);
  // A few words before an image wait for it. Alone they would cost a pass over the weights, and a prompt that has
  // begun can no longer take the pages of an older one with the same image.
  const PromptTiles& tiles = sequence.job.tiles;
  const bool only_words = ready < end && tiles.first_from(start) == tiles.first_from(ready);
  return only_words && ready - start < plan_.busy_prefill_chunk ? 0 : ready - start;
}

void Scheduler::add_chunk(Sequence& sequence, int token_count, Step& step, Flight& flight) {
  const TileScheduler::Reader reader = sequence.reader();
  const int start = sequence.scheduled;
  sequence.prefilled = start + token_count == sequence.length();
  StepSequence& entry = enter(sequence, token_count, step, flight);
  entry.tokens.assign(sequence.tokens.begin() + start, sequence.tokens.begin() + start + token_count);
  if (!sequence.prefilled) entry.next_token = sequence.tokens[start + token_count];
  entry.embeddings = tiles_.read(reader, token_count);
  if (entry.sampling && entry.sampling->row.penalized()) {
    entry.history = sequence.job.tiles.without_placeholders(sequence.tokens);
  }
  if (const Logits& logits = sequence.job.logits; logits.values) {
    entry.logits = logits.values.get() + start * logits.vocabulary;
  }
}

}  // namespace turbo
