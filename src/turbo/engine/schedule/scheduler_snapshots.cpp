// The part of the scheduler that saves a hybrid model's states as snapshots, and resumes sequences from them.
#include <utility>

#include "turbo/engine/schedule/scheduler.h"

namespace turbo {
namespace {

void add_copies(std::vector<BlockCopy>& copies, const std::vector<PageId>& source, const std::vector<PageId>& target) {
  for (size_t i = 0; i < source.size(); ++i) copies.push_back({source[i], target[i]});
}

}  // namespace

// The longest prefix of the first `count` tokens that has both its pages and a snapshot.
int Scheduler::resumable_tokens(const Sequence& sequence, int count) const {
  return states_.resumable_pages(cache_.match(sequence.table, sequence.content(), count)) * page_tokens_;
}

// Claims the best snapshot for a sequence that has run nothing yet, unless it has one as good. Returns its position.
int Scheduler::claim_snapshot(Sequence& sequence) {
  const std::vector<PageId> prefix = cache_.match(sequence.table, sequence.content(), reusable_tokens(sequence));
  const int position = states_.resumable_pages(prefix) * page_tokens_;
  sequence.points.set_fork(static_cast<int>(prefix.size()) * page_tokens_);
  if (position <= sequence.scheduled) return sequence.scheduled;

  const auto page_before = [&](int point) { return prefix[point / page_tokens_ - 1]; };
  const int last = sequence.points.last_named();
  // A system prompt's snapshot is thus kept for as long as conversations that have it go on.
  for (const int point : sequence.points.named()) {
    if (point <= position && point < last) states_.renew(page_before(point), Worth::shared);
  }
  sequence.source = states_.claim(page_before(position), position < last);
  return position;
}

// The copy does not wait for the sequence's first chunk, so that no snapshot stays pinned for longer than a step.
void Scheduler::add_restore(Sequence& sequence, Step& step, Flight& flight) {
  const SnapshotId source = *std::exchange(sequence.source, std::nullopt);
  add_copies(step.restores, states_.blocks_of(source), sequence.state);
  flight.copies.push_back({&sequence, source});
  ++sequence.steps_in_flight;
}

// Called last, so that snapshots get only the room which the step has left.
void Scheduler::add_saves(Step& step, Flight& flight) {
  for (const Flight::Member& member : flight.members) {
    Sequence& sequence = *member.sequence;
    const int position = sequence.scheduled;
    const std::optional<Worth> worth = sequence.points.worth_at(position);
    if (!worth || is_saved(sequence, position)) continue;
    const std::optional<SnapshotId> target = states_.create(position / page_tokens_, *worth);
    if (!target) continue;
    add_copies(step.saves, sequence.state, states_.blocks_of(*target));
    flight.copies.push_back({&sequence, *target});
    ++sequence.steps_in_flight;
    sequence.unproven.push_back({position, *target});
  }
}

// Whether the same state is in the index, or on its way there, as it is when prompts that start alike come together.
bool Scheduler::is_saved(const Sequence& sequence, int position) const {
  if (position > sequence.length()) return false;  // some of its tokens are still on the device
  for (const auto& [id, other] : running_) {
    if (other.ended() || position > other.length()) continue;
    for (const Saved& saved : other.unproven) {
      if (saved.position != position || !states_.holds(saved.snapshot)) continue;
      if (other.content().begins_like(sequence.content(), position)) return true;
    }
  }
  return resumable_tokens(sequence, position) == position;
}

// Those whose pages have just been indexed. A NaN in a state would have reached the logits that proved them finite.
void Scheduler::publish_snapshots(Sequence& sequence) {
  auto saved = sequence.unproven.begin();
  for (; saved != sequence.unproven.end() && saved->position <= sequence.length(); ++saved) {
    states_.publish(saved->snapshot, sequence.table.pages[saved->position / page_tokens_ - 1]);
  }
  sequence.unproven.erase(sequence.unproven.begin(), saved);
}

void Scheduler::release_state(Sequence& sequence) {
  // The next turn cannot come before this one ends, so the snapshot for it starts to age now.
  if (const int depth = sequence.points.last_named() / page_tokens_; depth > 0 && depth <= sequence.table.indexed) {
    states_.renew(sequence.table.pages[depth - 1], Worth::named);
  }
  for (const Saved& saved : std::exchange(sequence.unproven, {})) states_.drop(saved.snapshot);
  cache_.release(std::exchange(sequence.state, {}));
}

}  // namespace turbo
