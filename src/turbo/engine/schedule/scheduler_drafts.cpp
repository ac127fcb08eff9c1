// The part of the scheduler that adds drafts to steps, and learns from how they fared.
//
// A sequence's `scheduled` counts the drafts in flight as accepted, so it has pages for the most that they can yield.
// Those that were not are taken off as their step is committed.
#include <algorithm>
#include <iterator>

#include "turbo/engine/schedule/scheduler.h"

namespace turbo {

// The lookup needs the latest tokens, so after a step that may yield many, none is scheduled ahead.
bool Scheduler::lookup_is_due() const { return plan_.drafts.source == DraftSource::ngram && flights_.back().verifies; }

// Only for a step that holds nothing else: one with prompts or images has no arithmetic to spare.
void Scheduler::add_drafts(Step& step, Flight& flight) {
  std::vector<Prospect> prospects;
  for (const Flight::Member& member : flight.members) prospects.push_back(prospect_of(member));
  const std::vector<int> lengths = choose_draft_lengths(prospects, plan_.drafts, true);
  for (size_t i = 0; i < lengths.size(); ++i) {
    Flight::Member& member = flight.members[i];
    Sequence& sequence = *member.sequence;
    StepSequence& entry = step.sequences[i];
    if (lengths[i] == 0 || !extend(sequence, entry, lengths[i])) continue;
    entry.drafts = next_drafts(sequence, prospects[i].unseen, lengths[i]);
    if (sequence.job.guided) {
      std::move(member.draft_masks.begin(), member.draft_masks.begin() + lengths[i], std::back_inserter(entry.masks));
    }
    sequence.scheduled += lengths[i];
    member.drafts = lengths[i];
    flight.verifies = true;
  }
}

// Has the MTP head make drafts for the next step.
void Scheduler::add_rounds(Step& step, const Flight& flight) {
  std::vector<Prospect> prospects;
  for (const Flight::Member& member : flight.members) {
    const Sequence& sequence = *member.sequence;
    prospects.push_back({sequence.position_limit - sequence.scheduled, sequence.acceptance.chance()});
  }
  const std::vector<int> lengths = choose_draft_lengths(prospects, plan_.drafts, false);
  const int rounds = *std::max_element(lengths.begin(), lengths.end());
  for (size_t i = 0; i < lengths.size(); ++i) {
    Sequence& sequence = *flight.members[i].sequence;
    // The first round is at the last token that stands, and each other one a position further.
    if (lengths[i] == 0 || rounds > prospects[i].most || !extend(sequence, step.sequences[i], rounds - 1)) continue;
    step.sequences[i].drafting = true;
    step.rounds = rounds;
    sequence.held = rounds;
  }
}

// For a sequence whose next token has just been scheduled.
Prospect Scheduler::prospect_of(const Flight::Member& member) const {
  const Sequence& sequence = *member.sequence;
  const bool looks_up = plan_.drafts.source == DraftSource::ngram;
  const int at_hand = !looks_up ? member.held : sequence.lookup.has_guess() ? plan_.drafts.most : 0;
  // A state is whole only after a plain step, and a snapshot needs its position to be certain as it is scheduled.
  const int last = sequence.points.after(sequence.scheduled - 1) - plan_.steps_in_flight;
  int most = std::min(at_hand, std::min(last, sequence.position_limit) - sequence.scheduled);
  if (sequence.job.guided) most = std::min(most, static_cast<int>(member.draft_masks.size()));
  return {most, sequence.acceptance.chance(), looks_up ? sequence.scheduled - sequence.length() : 0};
}

std::vector<int32_t> Scheduler::next_drafts(const Sequence& sequence, int unseen, int count) const {
  std::vector<int32_t> drafts(count, kFromSlot);
  for (int i = 0; plan_.drafts.source == DraftSource::ngram && i < count; ++i) {
    drafts[i] = sequence.lookup.guess(sequence.tokens, unseen + i);
  }
  return drafts;
}

// Gives an entry the pages for that many positions more, if they are to be had: drafts preempt no one.
bool Scheduler::extend(Sequence& sequence, StepSequence& entry, int positions) {
  const int pages = cache_.pages_for(sequence.scheduled + positions);
  if (pages - static_cast<int>(sequence.table.pages.size()) > states_.available()) return false;
  grow(sequence, sequence.scheduled + positions);
  entry.pages.assign(sequence.table.pages.begin(), sequence.table.pages.begin() + pages);
  return true;
}

// After a token has been committed. The lookup's guesses are judged whether or not they were drafted, which is free.
void Scheduler::learn(Sequence& sequence, bool was_drafted, bool was_accepted) {
  if (plan_.drafts.source == DraftSource::ngram) {
    const NgramLookup& lookup = sequence.lookup;
    if (lookup.has_guess()) sequence.acceptance.record(lookup.guess(sequence.tokens) == sequence.tokens.back());
    sequence.lookup.update(sequence.tokens);
  } else if (was_drafted) {
    sequence.acceptance.record(was_accepted);
  } else {
    sequence.acceptance.rest();
  }
}

// A guide must make a mask for each draft, so it is offered those that would be worth their cost in a step alone.
void Scheduler::offer_drafts(Sequence& sequence, std::vector<int32_t> made) {
  if (sequence.lookup.has_guess()) made = next_drafts(sequence, 0, plan_.drafts.most);
  const Prospect prospect{static_cast<int>(made.size()), sequence.acceptance.chance()};
  made.resize(choose_draft_lengths({prospect}, plan_.drafts, true).front());
  sequence.offered = made.size();
  sequence.update.drafts = std::move(made);
}

// Keeps the masks that one step can use.
void Scheduler::judge_masks(Sequence& sequence, std::vector<TokenMask>& masks) {
  // A draft that the grammar forbids is never verified, and its round was wasted all the same.
  if (masks.size() <= sequence.offered && plan_.drafts.source == DraftSource::mtp) sequence.acceptance.record(false);
  size_t usable = std::min(masks.size(), 1 + sequence.offered);
  // A step's samples share their settings, so one whose mask lifts the minimum length comes alone.
  const std::shared_ptr<const SamplingParams>& sampling = sequence.job.sampling;
  for (size_t i = 0; i < usable && usable > 1; ++i) {
    if (sampling_under(masks[i], sampling, sequence.length() + i) != sampling) usable = std::max<size_t>(i, 1);
  }
  masks.resize(usable);
}

}  // namespace turbo
