// Decides what each step holds. Integers only: it knows no device, no thread and no clock.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "turbo/cache/page_cache.h"
#include "turbo/cache/state_store.h"
#include "turbo/engine/plan/plan.h"
#include "turbo/engine/request.h"
#include "turbo/engine/schedule/draft_length.h"
#include "turbo/engine/schedule/ngram_lookup.h"
#include "turbo/engine/schedule/snapshot_points.h"
#include "turbo/engine/schedule/tile_scheduler.h"
#include "turbo/engine/step.h"
#include "turbo/ops/kv_layout.h"

namespace turbo {

struct Stats {
  int running = 0;
  int waiting = 0;
  int pages_total = 0;
  int pages_in_use = 0;  // held by requests, their recurrent states included
  int pages_cached = 0;  // held only by the prefix index, or by snapshots of states
  int64_t preemptions = 0;
  int64_t encoded_tiles = 0;
  int64_t drafted_tokens = 0;  // that steps have verified
  int64_t accepted_tokens = 0;
  std::optional<std::string> fault;  // why the engine has stopped
};

// Requests are admitted oldest first and preempted youngest first, so the oldest is in every step until its last has
// been scheduled, or else its images are. The exception is a guided one that lacks its mask: it is passed over, in the
// queue and in a step. The work of a step does not grow with the queue.
// In a pipeline, sequences that decode take turns, each in one step at a time.
class Scheduler {
 public:
  Scheduler(const Plan& plan, const Vocabulary& vocabulary, int page_tokens = kPageTokens);

  // Ids must ascend.
  void add(RequestId id, Job job);
  // These three ignore a request that has ended.
  void cancel(RequestId id);
  void fail(RequestId id, std::string error);
  // A guided request needs one mask at first, and one after each update. A mask out of turn fails its request.
  // Any more are for the samples after the update's drafts, of which no others are verified.
  void allow(RequestId id, std::vector<TokenMask> masks);

  // The next step, or none if there is no work, all of it waits for masks, or a step in flight must be committed first.
  std::optional<Step> schedule();
  // Takes the result of the oldest step in flight.
  void commit(StepResult result);
  // A request's last update appears only once its pages are back.
  std::vector<Update> take_updates();
  // The requests that have been admitted since the last call, for the first time or after a preemption.
  std::vector<RequestId> take_admitted();

  int steps_in_flight() const { return static_cast<int>(flights_.size()); }
  bool idle() const { return running_.empty() && waiting_.empty() && parked_.empty() && flights_.empty(); }
  Stats stats() const;
  // How often admission has looked at a request that waits: all that steps do with the queue.
  int64_t queue_visits() const { return queue_visits_; }
  // Throws unless every page, snapshot, slot and block of embeddings is accounted for.
  void audit() const;

 private:
  struct Saved {
    int position;
    SnapshotId snapshot;  // which may have been evicted since
  };

  struct Sequence {
    Job job;
    std::vector<int32_t> tokens;   // the prompt, then what has been committed
    int position_limit = 0;        // the most tokens that it can ever have in the cache
    Update update;                 // not yet handed out
    std::vector<TokenMask> masks;  // for its next samples, until the first is scheduled
    SnapshotPoints points;
    NgramLookup lookup;
    Acceptance acceptance;
    size_t offered = 0;  // drafts, to its guide

    // The rest holds while it is running.
    int slot = 0;
    PageTable table;
    int scheduled = 0;                 // tokens that are in the cache, or that steps in flight may put there
    int held = 0;                      // drafts that its last step leaves in its slot
    bool prefilled = false;            // all of `tokens` has been scheduled, so its next token is on the device
    int steps_in_flight = 0;           // each copy of its state counts as one more
    int64_t last_step = 0;             // the number of the last that held it
    std::vector<PageId> state;         // a hybrid model's, as of `scheduled`
    std::optional<SnapshotId> source;  // to be copied to `state` by the step that is being scheduled
    std::vector<Saved> unproven;       // snapshots that no sample has followed yet, in order

    int length() const { return static_cast<int>(tokens.size()); }
    int prompt_length() const { return static_cast<int>(job.prompt.size()); }
    Content content() const { return {tokens, &job.tiles.spans()}; }
    TileScheduler::Reader reader() const { return {&job.tiles, scheduled}; }
    bool ended() const { return update.finish_reason.has_value(); }
    bool prefilling() const { return !ended() && !prefilled; }
    bool will_decode() const { return !ended() && prefilled && scheduled < position_limit; }
    bool lacks_mask() const { return job.guided && masks.empty(); }
  };

  // A step that has been scheduled and not committed.
  struct Flight {
    struct Member {
      Sequence* sequence;
      bool sampled;
      int held;  // as of the step before
      std::vector<TokenMask> draft_masks{};
      int drafts = 0;  // that it verifies
    };
    struct Copy {
      Sequence* sequence;
      SnapshotId snapshot;  // pinned
    };
    std::vector<Member> members;         // in the order of Step::sequences
    std::vector<PageId> replaced_pages;  // that no table holds any more, and no later step reads
    std::vector<Copy> copies;
    int decodes = 0;  // of its members
    bool verifies = false;
  };

  bool hybrid() const { return plan_.state_blocks > 0; }
  Sequence* find_open(RequestId id);
  std::map<RequestId, Sequence>& queue_for(const Sequence& sequence);
  bool mask_is_due() const;
  bool make_room_to_decode();
  void preempt_youngest();
  bool admit();
  int reusable_tokens(const Sequence& sequence) const;
  void skip_cached_prefix(Sequence& sequence);
  void grow(Sequence& sequence, int token_count);
  void add_decodes(Step& step, Flight& flight);
  void add_prefills(Step& step, Flight& flight);
  int reach_of(const Sequence& sequence) const;
  void add_chunk(Sequence& sequence, int token_count, Step& step, Flight& flight);
  StepSequence& enter(Sequence& sequence, int token_count, Step& step, Flight& flight);

  void accept(Sequence& sequence, SequenceResult& result, int drafts);
  void accept_token(Sequence& sequence, TokenLogprob chosen, std::vector<TokenLogprob> best);
  void publish(Sequence& sequence);
  void report(Sequence& sequence);
  void vacate(Sequence& sequence);

  // scheduler_drafts.cpp
  bool lookup_is_due() const;
  void add_drafts(Step& step, Flight& flight);
  void add_rounds(Step& step, const Flight& flight);
  Prospect prospect_of(const Flight::Member& member) const;
  std::vector<int32_t> next_drafts(const Sequence& sequence, int unseen, int count) const;
  bool extend(Sequence& sequence, StepSequence& entry, int positions);
  void learn(Sequence& sequence, bool was_drafted, bool was_accepted);
  void offer_drafts(Sequence& sequence, std::vector<int32_t> made);
  void judge_masks(Sequence& sequence, std::vector<TokenMask>& masks);

  // scheduler_pipeline.cpp
  bool pipelined() const { return plan_.pp() > 1; }
  bool can_decode(const Sequence& sequence) const;
  void keep_micro_batch(std::vector<Sequence*>& ready) const;

  // scheduler_snapshots.cpp
  int resumable_tokens(const Sequence& sequence, int count) const;
  int claim_snapshot(Sequence& sequence);
  void add_restore(Sequence& sequence, Step& step, Flight& flight);
  void add_saves(Step& step, Flight& flight);
  bool is_saved(const Sequence& sequence, int position) const;
  void publish_snapshots(Sequence& sequence);
  void release_state(Sequence& sequence);

  Plan plan_;
  Vocabulary vocabulary_;
  int page_tokens_;
  PageCache cache_;
  StateStore states_;
  TileScheduler tiles_;
  std::vector<int> free_slots_;
  std::map<RequestId, Sequence> running_;
  std::map<RequestId, Sequence> waiting_;
  std::map<RequestId, Sequence> parked_;  // they join the queue when their masks come
  std::deque<Flight> flights_;
  std::vector<Update> updates_;
  std::vector<RequestId> admitted_;
  int64_t steps_ = 0;  // scheduled so far
  int64_t preemptions_ = 0;
  int64_t drafted_ = 0, accepted_ = 0;
  int64_t queue_visits_ = 0;
};

}  // namespace turbo
