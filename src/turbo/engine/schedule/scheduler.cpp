#include "turbo/engine/schedule/scheduler.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "turbo/core/error.h"

namespace turbo {
namespace {

// Why a sample cannot be delivered; empty if it can.
std::string fault_in(int32_t chosen, const std::vector<TokenLogprob>& best, int position, int token_limit) {
  if (chosen == kNotFinite) return concat("the model's logits for position ", position, " hold a NaN or an infinity");
  if (chosen == kNothingAllowed) return concat("every token is banned at position ", position);
  int32_t stray = chosen;
  const auto valid = [&](int32_t token) { return token >= 0 && token < token_limit; };
  for (const TokenLogprob& entry : best) stray = valid(entry.token) ? stray : entry.token;
  if (valid(stray)) return "";
  return concat("the sampler returned token id ", stray, ", outside the vocabulary of ", token_limit, " tokens");
}

}  // namespace

Scheduler::Scheduler(const Plan& plan, const Vocabulary& vocabulary, int page_tokens)
    : plan_(plan),
      vocabulary_(vocabulary),
      page_tokens_(page_tokens),
      cache_(plan.pages, page_tokens, hybrid()),
      states_(cache_, plan.state_blocks),
      tiles_(plan_, page_tokens),
      free_slots_(plan.max_batch_size) {
  require(cache_.pages_for(plan.session_len) + plan.state_blocks <= plan.pages, "a session of ", plan.session_len,
          " tokens", hybrid() ? ", with its recurrent state," : "", " does not fit in ", plan.pages, " pages");
  require(std::min({plan.max_batch_size, plan.prefill_chunk, plan.busy_prefill_chunk, plan.steps_in_flight}) > 0 &&
              plan.step_tokens >= plan.max_batch_size,
          "the plan leaves no room in a step");
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
}

void Scheduler::add(RequestId id, Job job) {
  Sequence& sequence = (job.guided ? parked_ : waiting_)[id];
  sequence.update.request = id;
  sequence.tokens = job.prompt;
  sequence.acceptance = Acceptance(plan_.drafts.source);
  // The last token of an answer is never run.
  sequence.position_limit = sequence.length() + std::max(job.max_new_tokens - 1, 0);
  sequence.points = SnapshotPoints(job, plan_, page_tokens_);
  if (!plan_.prefix_caching) job.tiles.make_private(id);
  sequence.job = std::move(job);
  if (sequence.job.max_new_tokens == 0 && !sequence.job.logits.values) {
    sequence.update.finish_reason = FinishReason::length;
    report(sequence);
  }
}

Scheduler::Sequence* Scheduler::find_open(RequestId id) {
  auto& sequences = running_.count(id) ? running_ : parked_.count(id) ? parked_ : waiting_;
  const auto found = sequences.find(id);
  return found == sequences.end() || found->second.ended() ? nullptr : &found->second;
}

// A guided one needs its mask first, so a grammar that is slow to compile holds no slot.
std::map<RequestId, Scheduler::Sequence>& Scheduler::queue_for(const Sequence& sequence) {
  return sequence.lacks_mask() ? parked_ : waiting_;
}

void Scheduler::cancel(RequestId id) {
  Sequence* sequence = find_open(id);
  if (!sequence) return;
  sequence->update.finish_reason = FinishReason::abort;
  report(*sequence);
}

void Scheduler::fail(RequestId id, std::string error) {
  Sequence* sequence = find_open(id);
  if (!sequence) return;
  sequence->update.finish_reason = FinishReason::error;
  sequence->update.error = std::move(error);
  report(*sequence);
}

void Scheduler::allow(RequestId id, std::vector<TokenMask> masks) {
  Sequence* sequence = find_open(id);
  if (!sequence) return;
  if (!sequence->lacks_mask() || sequence->steps_in_flight > 0) return fail(id, "a mask came that was not asked for");
  judge_masks(*sequence, masks);
  sequence->masks = std::move(masks);
  if (parked_.count(id)) waiting_.insert(parked_.extract(id));
}

std::optional<Step> Scheduler::schedule() {
  if (steps_in_flight() == plan_.steps_in_flight) return std::nullopt;
  const bool decodes_ahead = steps_in_flight() > 0 && !pipelined();
  if ((decodes_ahead && (mask_is_due() || lookup_is_due())) || !make_room_to_decode()) return std::nullopt;
  Step step;
  Flight flight;
  add_decodes(step, flight);
  const size_t decodes = step.sequences.size();
  const bool held_up_by_copies = admit();
  add_prefills(step, flight);
  if (plan_.drafts.most > 0 && decodes > 0 && decodes == step.sequences.size() && !step.encoding) {
    add_drafts(step, flight);
    if (plan_.drafts.source == DraftSource::mtp) add_rounds(step, flight);
  }
  if (!held_up_by_copies) add_saves(step, flight);
  if (step.sequences.empty() && !step.encoding) return std::nullopt;
  step.freed_pages = cache_.take_freed();
  flights_.push_back(std::move(flight));
  ++steps_;
  return step;
}

// Whether a guided sequence would miss its second step in a row. That step is then not scheduled ahead, which gives
// the mask as long as the step between takes. A slower mask gets no second chance.
bool Scheduler::mask_is_due() const {
  return std::any_of(running_.begin(), running_.end(), [this](const auto& entry) {
    const Sequence& sequence = entry.second;
    return sequence.lacks_mask() && sequence.will_decode() && sequence.last_step == steps_ - 2;
  });
}

// Preempts until every decoding sequence can have the page for its next token. Steps in flight are committed first,
// since they may end a sequence, and until then they need the pages of any victim, and the snapshots that they copy.
bool Scheduler::make_room_to_decode() {
  for (;; preempt_youngest()) {
    int needed = 0;
    for (const auto& [id, sequence] : running_) {
      if (can_decode(sequence)) {
        needed += sequence.scheduled == static_cast<int>(sequence.table.pages.size()) * page_tokens_;
      }
    }
    if (needed <= states_.available()) return true;
    if (!flights_.empty()) return false;
  }
}

void Scheduler::preempt_youngest() {
  const auto youngest = std::prev(running_.end());
  vacate(youngest->second);
  std::map<RequestId, Sequence>& queue = queue_for(youngest->second);
  queue.insert(running_.extract(youngest));
  ++preemptions_;
}

// A sequence gets its state and the pages for all its tokens at once, and only if that leaves a page for each one that
// may grow. So whatever is admitted can run for a while, and is not preempted just after its prefill.
// Returns whether the next in line lacks only the room of snapshots that steps are copying.
bool Scheduler::admit() {
  const auto may_grow = [&](const Sequence& sequence, int pages) {
    return !sequence.ended() && pages < cache_.pages_for(sequence.position_limit);
  };
  int headroom = 0;
  for (const auto& [id, sequence] : running_) {
    headroom += may_grow(sequence, static_cast<int>(sequence.table.pages.size()));
  }
  while (!waiting_.empty() && !free_slots_.empty()) {
    const auto candidate = waiting_.begin();
    Sequence& sequence = candidate->second;
    ++queue_visits_;
    const int pages = cache_.pages_for(sequence.length());
    const int reusable = reusable_tokens(sequence);
    const int shared =
        cache_.shared_pages(sequence.content(), hybrid() ? resumable_tokens(sequence, reusable) : reusable);
    headroom += may_grow(sequence, pages);
    const int lacking = plan_.state_blocks + pages - shared + headroom - states_.available();
    if (lacking > 0) return lacking <= states_.pinned_blocks();
    skip_cached_prefix(sequence);
    grow(sequence, sequence.length());
    sequence.state = states_.reserve(sequence.source);
    sequence.slot = free_slots_.back();
    free_slots_.pop_back();
    admitted_.push_back(candidate->first);
    running_.insert(waiting_.extract(candidate));
  }
  return false;
}

// The last token is always run, for its logits.
int Scheduler::reusable_tokens(const Sequence& sequence) const {
  return plan_.prefix_caching && !sequence.job.logits.values ? sequence.length() - 1 : 0;
}

// Until its first chunk is scheduled, a sequence can still gain from what older ones publish.
void Scheduler::skip_cached_prefix(Sequence& sequence) {
  if (sequence.scheduled > sequence.table.indexed * page_tokens_) return;
  cache_.reuse(sequence.table, sequence.content(), hybrid() ? claim_snapshot(sequence) : reusable_tokens(sequence));
  sequence.scheduled = sequence.table.indexed * page_tokens_;
  if (sequence.length() == sequence.prompt_length()) sequence.update.cached_tokens = sequence.scheduled;
}

void Scheduler::grow(Sequence& sequence, int token_count) {
  states_.make_room(cache_.pages_for(token_count) - static_cast<int>(sequence.table.pages.size()));
  cache_.grow(sequence.table, token_count);
}

void Scheduler::add_decodes(Step& step, Flight& flight) {
  std::vector<Sequence*> ready;
  for (auto& [id, sequence] : running_) {
    if (can_decode(sequence)) ready.push_back(&sequence);
  }
  if (pipelined()) keep_micro_batch(ready);
  for (Sequence* sequence : ready) {
    grow(*sequence, sequence->scheduled + 1);
    enter(*sequence, 1, step, flight);
  }
  flight.decodes = ready.size();
}

StepSequence& Scheduler::enter(Sequence& sequence, int token_count, Step& step, Flight& flight) {
  StepSequence& entry = step.sequences.emplace_back();
  entry.slot = sequence.slot;
  entry.start = sequence.scheduled;
  entry.state = sequence.state;
  entry.rope_shifts = sequence.job.tiles.rope_shifts(entry.start, token_count);
  entry.prompt_length = sequence.prompt_length();
  if (sequence.prefilled) entry.sampling = sequence.job.sampling;
  Flight::Member& member = flight.members.emplace_back(
      Flight::Member{&sequence, entry.sampling != nullptr, std::exchange(sequence.held, 0)});
  if (entry.sampling && sequence.job.guided) {
    member.draft_masks = std::exchange(sequence.masks, {});
    entry.masks.push_back(std::move(member.draft_masks.front()));
    member.draft_masks.erase(member.draft_masks.begin());
    entry.sampling = sampling_under(entry.masks.front(), entry.sampling, sequence.length());
  }
  sequence.scheduled += token_count;
  sequence.last_step = steps_;
  std::copy_n(sequence.table.pages.begin(), cache_.pages_for(sequence.scheduled), std::back_inserter(entry.pages));
  ++sequence.steps_in_flight;
  return entry;
}

void Scheduler::commit(StepResult result) {
  require(!flights_.empty(), "a result was committed with no step in flight");
  const Flight flight = std::move(flights_.front());
  flights_.pop_front();
  require(result.size() == flight.members.size(), "a step of ", flight.members.size(), " sequences returned ",
          result.size(), " results");
  cache_.release(flight.replaced_pages);
  for (const auto& [sequence, snapshot] : flight.copies) {
    states_.unpin(snapshot);
    --sequence->steps_in_flight;
    report(*sequence);
  }
  for (size_t i = 0; i < result.size(); ++i) {
    Sequence& sequence = *flight.members[i].sequence;
    --sequence.steps_in_flight;
    if (sequence.ended()) {
      // It was stopped or cancelled after this step was scheduled, so the result is dropped.
    } else if (flight.members[i].sampled) {
      accept(sequence, result[i], flight.members[i].drafts);
    } else if (sequence.prefilled && sequence.steps_in_flight == 0) {
      sequence.update.logits = std::move(sequence.job.logits);
      sequence.update.finish_reason = FinishReason::length;
    }
    report(sequence);
  }
}

void Scheduler::accept(Sequence& sequence, SequenceResult& result, int drafts) {
  const int accepted = static_cast<int>(result.tokens.size()) - 1;
  require(accepted >= 0 && accepted <= drafts, "a sequence with ", drafts, " drafts returned ", accepted + 1,
          " tokens");
  sequence.scheduled -= drafts - accepted;
  drafted_ += drafts;
  accepted_ += accepted;
  result.best.resize(result.tokens.size());
  for (int i = 0; i <= accepted; ++i) {
    accept_token(sequence, result.tokens[i], std::move(result.best[i]));
    if (sequence.ended()) return;
    if (plan_.drafts.most > 0) learn(sequence, i < drafts, i < accepted);
  }
  if (sequence.job.guided) offer_drafts(sequence, std::move(result.drafts));
}

void Scheduler::accept_token(Sequence& sequence, TokenLogprob chosen, std::vector<TokenLogprob> best) {
  const Job& job = sequence.job;
  Update& update = sequence.update;
  update.error = fault_in(chosen.token, best, sequence.length(), vocabulary_.token_limit);
  if (!update.error.empty()) {
    update.finish_reason = FinishReason::error;
    update.fault = chosen.token != kNothingAllowed;
    return;
  }
  publish(sequence);

  sequence.tokens.push_back(chosen.token);
  update.tokens.push_back(chosen.token);
  if (job.logprobs) update.logprobs.emplace_back(std::move(best)).push_back(chosen);
  if (std::binary_search(job.stop_ids.begin(), job.stop_ids.end(), chosen.token)) {
    update.finish_reason = FinishReason::stop;
  } else if (sequence.length() > sequence.position_limit) {
    update.finish_reason = FinishReason::length;
  }
}

// Called when the logits after `tokens` have proved finite, which keeps NaN out of the prefix index.
void Scheduler::publish(Sequence& sequence) {
  if (!plan_.prefix_caching) return;
  const std::vector<PageId> replaced = cache_.publish(sequence.table, sequence.content(), sequence.length());
  publish_snapshots(sequence);
  if (sequence.steps_in_flight == 0) return cache_.release(replaced);
  std::vector<PageId>& later = flights_.back().replaced_pages;
  later.insert(later.end(), replaced.begin(), replaced.end());
}

// Hands out a sequence's news. One that has ended waits for its last step, and is then destroyed.
void Scheduler::report(Sequence& sequence) {
  Update& update = sequence.update;
  const RequestId id = update.request;
  if (!sequence.ended()) {
    if (update.tokens.empty()) return;
    updates_.push_back(std::move(update));
    update = {};
    update.request = id;
    update.cached_tokens = updates_.back().cached_tokens;
  } else if (sequence.steps_in_flight == 0) {
    updates_.push_back(std::move(update));
    if (waiting_.erase(id) + parked_.erase(id) > 0) return;
    vacate(sequence);
    running_.erase(id);
  }
}

void Scheduler::vacate(Sequence& sequence) {
  release_state(sequence);
  cache_.release(std::exchange(sequence.table, {}).pages);
  free_slots_.push_back(sequence.slot);
  sequence.scheduled = sequence.held = 0;
  sequence.prefilled = false;
}

std::vector<Update> Scheduler::take_updates() { return std::exchange(updates_, {}); }

std::vector<RequestId> Scheduler::take_admitted() { return std::exchange(admitted_, {}); }

Stats Scheduler::stats() const {
  Stats stats;
  stats.running = static_cast<int>(running_.size());
  stats.waiting = static_cast<int>(waiting_.size() + parked_.size());
  stats.pages_total = cache_.pool().total();
  stats.pages_in_use = cache_.pool().in_use() - states_.snapshot_blocks();
  stats.pages_cached = cache_.pool().cached() + states_.snapshot_blocks();
  stats.preemptions = preemptions_;
  stats.drafted_tokens = drafted_;
  stats.accepted_tokens = accepted_;
  stats.encoded_tiles = tiles_.encoded_tiles();
  return stats;
}

void Scheduler::audit() const {
  std::vector<PageId> held;
  std::vector<SnapshotId> pins, unproven;
  std::vector<int> slots = free_slots_;
  for (const auto& [id, sequence] : running_) {
    held.insert(held.end(), sequence.table.pages.begin(), sequence.table.pages.end());
    held.insert(held.end(), sequence.state.begin(), sequence.state.end());
    for (const Saved& saved : sequence.unproven) unproven.push_back(saved.snapshot);
    slots.push_back(sequence.slot);
  }
  for (const Flight& flight : flights_) {
    held.insert(held.end(), flight.replaced_pages.begin(), flight.replaced_pages.end());
    for (const Flight::Copy& copy : flight.copies) pins.push_back(copy.snapshot);
  }
  states_.audit(std::move(held), pins, unproven);
  tiles_.audit();
  std::sort(slots.begin(), slots.end());
  require(static_cast<int>(slots.size()) == plan_.max_batch_size &&
              std::adjacent_find(slots.begin(), slots.end()) == slots.end(),
          "a batch slot has been lost or given out twice");
}

}  // namespace turbo
