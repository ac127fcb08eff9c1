// The part of the scheduler that adds chunks of prompts to a step, and the encoding of their images.
#include <algorithm>

#include "turbo/engine/schedule/prefill_budget.h"
#include "turbo/engine/schedule/scheduler.h"

namespace turbo {

void Scheduler::add_prefills(Step& step, Flight& flight) {
  std::vector<Sequence*> sequences;
  std::vector<TileScheduler::Reader> readers;
  // A stream waits for this step if its last token is in it, and also if it sits the step out, for its mask or because
  // the drafts in flight may finish it.
  bool busy = !step.sequences.empty();
  for (auto& [id, sequence] : running_) {
    busy |= sequence.prefilled && !sequence.ended() && sequence.length() < sequence.position_limit;
    if (!sequence.prefilling()) continue;
    skip_cached_prefix(sequence);
    if (sequence.source) add_restore(sequence, step, flight);
    sequences.push_back(&sequence);
    readers.push_back(sequence.reader());
  }
  const int64_t share = encoder_share(plan_, busy);
  const int64_t encoded = std::min(tiles_.schedule(readers, share, step.encoding), share);

  std::vector<Prefill> prefills;
  for (const Sequence* sequence : sequences) {
    prefills.push_back({sequence->scheduled, sequence->length() - sequence->scheduled, reach_of(*sequence)});
  }
  const std::vector<int> chunks =
      choose_chunks(prefills, plan_, {busy, static_cast<int>(step.sequences.size()), encoded});
  for (size_t i = 0; i < chunks.size(); ++i) {
    if (chunks[i] > 0) add_chunk(*sequences[i], chunks[i], step, flight);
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
