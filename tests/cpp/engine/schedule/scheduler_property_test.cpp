// Random plans, arrivals, masks, cancellations and failures in a tiny pool. The fake device throws on any misuse.
#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <set>

#include "engine/rig.h"
#include "turbo/core/error.h"

namespace turbo::test {
namespace {

class Random {
 public:
  explicit Random(uint64_t seed) : bits_(seed) {}
  int between(int low, int high) { return low + static_cast<int>(bits_() % (high - low + 1)); }
  bool one_in(int count) { return between(1, count) == 1; }

 private:
  std::mt19937_64 bits_;
};

Plan random_plan(Random& random, int page_tokens) {
  Plan plan;
  plan.pages = random.between(2, 20);
  plan.session_len = plan.pages * page_tokens;
  if (random.one_in(2)) plan.session_len = random.between(2, plan.session_len);
  plan.max_batch_size = random.between(1, 8);
  plan.step_tokens = plan.max_batch_size + random.between(0, 16);
  plan.prefill_chunk = random.between(1, plan.step_tokens);
  plan.busy_prefill_chunk = random.between(1, plan.prefill_chunk);
  plan.steps_in_flight = random.between(1, 3);
  plan.prefix_caching = !random.one_in(5);
  return plan;
}

// Some overlap nothing.
void add_stages(Random& random, Plan& plan) {
  std::vector<int> layers(random.between(2, 4));
  for (int& count : layers) count = random.between(1, 3);
  plan = pipelined(plan, layers);
  if (random.one_in(6)) plan.steps_in_flight = 1;
}

// Half of the pools hold nothing but one session and its state.
void add_states(Random& random, Plan& plan) {
  plan.state_blocks = random.between(1, 5);
  plan.pages += plan.state_blocks * (random.one_in(2) ? 1 : random.between(2, 10));
  plan.snapshot_interval = random.between(1, 24);
}

// Half of the tables hold nothing but the largest tile.
void add_encoder(Random& random, Plan& plan, int page_tokens) {
  add_fake_encoder(plan, random.between(1, 12), page_tokens);
  ImagePlan& images = *plan.images;
  if (random.one_in(2)) images.stored_tokens += page_tokens * random.between(1, 12);
  images.batch_tokens += random.between(0, 12);
  images.token_cost = random.one_in(3) ? 1000 : random.between(1, 60);
  plan.limits.tokens = random.between(3, 12);
}

// Few pictures and few places, so that requests often share some, and differ in nothing else.
void add_tiles(Random& random, const Plan& plan, Request& request) {
  int position = 0;
  if (!request.tiles.empty()) position = request.tiles.back().position + request.tiles.back().pixels->values.size() / 3;
  while (!random.one_in(4)) {
    const int picture = random.between(0, 3), most = plan.images->tile_tokens;
    const int height = std::min(1 + picture % 3, most), width = picture == 0 ? 1 : most / height;
    position += random.one_in(3) ? 2 : 0;
    if (position + height * width > static_cast<int>(request.prompt.size())) break;
    request.tiles.push_back(fake_tile(position, height, width, random.between(0, 1)));
    position += height * width;
  }
}

// Half always draft all that they may.
void add_drafts(Random& random, Plan& plan, DraftSource source) {
  plan.drafts = {source, random.between(1, kMaxDrafts), random.one_in(2), random.between(2, 24)};
  plan.drafts.token_cost = plan.drafts.round_cost = 0.02;
  plan.step_tokens = std::max(plan.step_tokens, plan.drafts.tokens);
}

Request random_request(Random& random, const Rig& rig) {
  const int longest = rig.plan.session_len - 1;
  const int length = random.between(1, random.one_in(3) ? longest : std::max(longest / 4, 1));
  Request request = plain_request(length, random.between(0, longest + 2), random.between(0, 2));
  if (!rig.requests.empty() && random.one_in(4)) {  // the next turn of a chat
    const int earlier = random.between(0, static_cast<int>(rig.requests.size()) - 1);
    request.prompt = rig.requests[earlier].prompt;
    request.tiles = rig.requests[earlier].tiles;
    for (const int32_t token : rig.answers[earlier].tokens) request.prompt.push_back(token);
    request.prompt.resize(std::min<size_t>(request.prompt.size() + 1, longest));
  }
  if (random.one_in(3)) request.prompt.back() = random.between(0, kFakeVocabulary.size - 1);
  if (random.one_in(30)) request.prompt[request.prompt.size() / 2] = kNanToken;
  if (random.one_in(2)) request.seed = random.between(0, 8);  // among them, the two that fail
  if (random.one_in(2)) request.stop_ids = {random.between(0, 31), random.between(0, 31)};
  if (random.one_in(4)) request.min_new_tokens = random.between(0, 10);
  if (random.one_in(3)) request.frequency_penalty = 1;
  if (random.one_in(3)) request.logprobs = random.between(0, 2);
  request.logits = random.one_in(12);
  if (rig.plan.drafts.source == DraftSource::ngram && !random.one_in(4)) {  // an answer that mostly repeats one token
    for (int token = 4; token < kFakeVocabulary.token_limit; ++token) request.logit_bias[token] = -INFINITY;
  }
  if (rig.plan.images && random.one_in(request.tiles.empty() ? 1 : 2)) add_tiles(random, rig.plan, request);
  while (rig.plan.state_blocks > 0 && request.snapshot_points.size() < 3 && random.one_in(2)) {
    request.snapshot_points.push_back(random.between(0, static_cast<int>(request.prompt.size())));
  }
  return request;
}

// How often the runs met each case, to show that they test it.
struct Coverage {
  int64_t preemptions = 0, drafted = 0, accepted = 0;
  int guided_drafts = 0;
  int cache_hits = 0;
  int steps_that_restore = 0, steps_that_save = 0;
  int saves_in_decoding = 0;
  int early_stops = 0;  // where the grammar overruled a minimum length
  int sleeps = 0;       // with nothing to do but wait for a mask
  int batches_of_tiles = 0, encodings_resumed = 0, steps_that_only_encode = 0;
  std::map<FinishReason, int> endings;

  // Returns whether there is a step.
  bool count(const std::optional<Step>& step) {
    if (!step) return false;
    steps_that_restore += !step->restores.empty();
    steps_that_save += !step->saves.empty();
    saves_in_decoding += !step->saves.empty() && step->sequences.back().tokens.empty();
    batches_of_tiles += step->encoding.pixels.size() > 1;
    encodings_resumed += step->encoding.pieces.first > 0;
    for (const StepSequence& sequence : step->sequences) guided_drafts += sequence.masks.size() > 1;
    steps_that_only_encode += step->sequences.empty();
    return true;
  }
};

// Counts the steps that pass while a request is the oldest. It is in each of them and is never preempted, so it needs
// at most one for each token that it has yet to run, besides those that were in flight before it and after its end.
// A guided one waits for its masks, so it is not counted. Each tile adds its pieces, and those of a batch under way.
// Near its end, one sits out for as long as its drafts in flight might finish it.
// In a pipeline it waits for its own step to end, and then for each other micro-batch to have a turn.
class ProgressWatch {
 public:
  void before_commit(const Rig& rig) {
    const auto count = static_cast<RequestId>(rig.answers.size());
    while (oldest_ < count && rig.answers[oldest_].finish_reason) ++oldest_;
    if (oldest_ == count) return;  // the step only encodes, for a request that has been cancelled
    if (oldest_ != watched_ || rig.guided[oldest_]) {
      watched_ = oldest_;
      allowance_ = rig.requests[oldest_].prompt.size() + rig.solo(oldest_).tokens.size() + 2 * rig.plan.steps_in_flight;
      allowance_ += 2 * rig.plan.drafts.most * rig.plan.steps_in_flight * rig.plan.steps_in_flight;
      if (!rig.requests[oldest_].tiles.empty()) allowance_ += 2 * rig.requests[oldest_].tiles.size() * kMostPieces;
      if (rig.plan.pp() > 1) allowance_ *= 2 * rig.plan.steps_in_flight;
    }
    ASSERT_GT(allowance_--, 0u) << "request " << oldest_ << " is starving";
  }

 private:
  static constexpr size_t kMostPieces = 4 * 8;  // stages, and parts of each

  RequestId oldest_ = 0;
  RequestId watched_ = -1;
  size_t allowance_ = 0;
};

void expect_solo_answer(const Rig& rig, RequestId id, bool cancelled) {
  SCOPED_TRACE(concat("request ", id));
  const Answer& answer = rig.answers[id];
  Answer solo = rig.solo(id);
  if (cancelled && answer.finish_reason == FinishReason::abort) {
    ASSERT_LE(answer.tokens.size(), solo.tokens.size());
    solo.tokens.resize(answer.tokens.size());
    EXPECT_EQ(answer.tokens, solo.tokens);
    return;
  }
  EXPECT_EQ(answer.finish_reason, solo.finish_reason);
  EXPECT_EQ(answer.tokens, solo.tokens);
  EXPECT_EQ(answer.logprobs, solo.logprobs);
  EXPECT_EQ(answer.logits, solo.logits);
  EXPECT_EQ(answer.error.empty(), answer.finish_reason != FinishReason::error);
  EXPECT_LT(answer.cached_tokens, static_cast<int>(rig.requests[id].prompt.size()));
}

void run_at_random(uint64_t seed, bool with_guides, bool with_states, bool with_images, DraftSource source,
                   bool with_stages, Coverage& coverage) {
  constexpr int kRequests = 40;
  Random random(seed);
  const int page_tokens = random.between(1, 4);
  Plan plan = random_plan(random, page_tokens);
  if (with_stages) add_stages(random, plan);
  if (with_states) add_states(random, plan);
  if (with_images) add_encoder(random, plan, page_tokens);
  if (source != DraftSource::none) add_drafts(random, plan, source);
  Rig rig(plan, page_tokens);
  const int arrival_gap = random.between(1, 12);
  std::set<RequestId> cancelled;
  ProgressWatch watch;

  while (rig.requests.size() < kRequests || !rig.scheduler.idle()) {
    if (rig.requests.size() < kRequests && random.one_in(arrival_gap)) {
      const Request request = random_request(random, rig);
      rig.add(request, with_guides && !request.logits && random.one_in(2));
    }
    for (const RequestId id : std::set(rig.owed_masks)) {
      if (random.one_in(1 + id % 3 * 4)) rig.allow(id);
    }
    if (!rig.requests.empty() && random.one_in(8)) {
      const RequestId id = random.between(0, static_cast<int>(rig.requests.size()) - 1);
      cancelled.insert(id);
      rig.cancel(id);
    }
    const bool in_flight = rig.scheduler.steps_in_flight() > 0;
    if ((in_flight && random.one_in(5)) || !coverage.count(rig.launch())) {
      const Stats stats = rig.scheduler.stats();
      if (!in_flight && !rig.scheduler.idle()) {
        // The forward loop would sleep now. A request that has its mask may wait only for room that others hold.
        ++coverage.sleeps;
        ASSERT_GE(static_cast<int>(rig.owed_masks.size()), stats.running > 0 ? stats.running : stats.waiting)
            << "requests wait, but nothing runs";
        ASSERT_FALSE(rig.launch()) << "there was work, and the loop would have slept through it";
      }
      if (in_flight) {
        ASSERT_NO_FATAL_FAILURE(watch.before_commit(rig));
        rig.commit();
      }
    }
    rig.scheduler.audit();
    if (rig.scheduler.idle()) {
      ASSERT_EQ(rig.scheduler.stats().pages_in_use, 0);
    }
  }

  for (RequestId id = 0; id < kRequests; ++id) {
    expect_solo_answer(rig, id, cancelled.count(id) > 0);
    coverage.cache_hits += rig.answers[id].cached_tokens > 0;
    const Answer& answer = rig.answers[id];
    coverage.early_stops += answer.finish_reason == FinishReason::stop &&
                            static_cast<int64_t>(answer.tokens.size()) <= rig.requests[id].min_new_tokens;
    ++coverage.endings[rig.answers[id].finish_reason.value()];
  }
  coverage.preemptions += rig.scheduler.stats().preemptions;
  coverage.drafted += rig.scheduler.stats().drafted_tokens;
  coverage.accepted += rig.scheduler.stats().accepted_tokens;
}

Coverage run_many(bool with_guides, bool with_states = false, bool with_images = false,
                  DraftSource source = DraftSource::none, bool with_stages = false) {
  Coverage coverage;
  const int runs = source == DraftSource::none && !with_stages ? 500 : 150;
  for (int seed = 0; seed < runs && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(concat("seed ", seed));
    EXPECT_NO_THROW(run_at_random(seed, with_guides, with_states, with_images, source, with_stages, coverage));
  }
  EXPECT_GT(coverage.preemptions, with_states ? runs / 5 : runs);  // states leave room for fewer at once
  EXPECT_GT(coverage.cache_hits, with_images ? runs / 2 : runs);   // most pictures differ
  for (const auto reason : {FinishReason::stop, FinishReason::length, FinishReason::abort, FinishReason::error}) {
    EXPECT_GT(coverage.endings[reason], runs);
  }
  return coverage;
}

TEST(SchedulerProperty, EveryAnswerIsItsSoloAnswerAndEveryPageComesBack) {
  const Coverage coverage = run_many(false);
  EXPECT_EQ(coverage.early_stops + coverage.sleeps, 0);
}

TEST(SchedulerProperty, SoItIsWithGuidedRequestsWhoseMasksComeAtAnyTime) {
  const Coverage coverage = run_many(true);
  EXPECT_GT(coverage.early_stops, 50);
  EXPECT_GT(coverage.sleeps, 500);
}

TEST(SchedulerProperty, SoItIsWithRecurrentStatesAndTheirSnapshots) {
  for (const bool with_guides : {false, true}) {
    const Coverage coverage = run_many(with_guides, true);
    EXPECT_GT(coverage.steps_that_restore, 500);
    EXPECT_GT(coverage.steps_that_save, 500);
    EXPECT_GT(coverage.saves_in_decoding, 500);
  }
}

TEST(SchedulerProperty, SoItIsWithDraftsFromEitherSource) {
  for (const DraftSource source : {DraftSource::ngram, DraftSource::mtp}) {
    const Coverage with_images = run_many(false, false, true, source),
                   with_the_rest = run_many(true, true, false, source);
    for (const Coverage& coverage : {with_images, with_the_rest}) {
      EXPECT_GT(coverage.accepted, 300);
      EXPECT_GT(coverage.drafted - coverage.accepted, 300);
    }
    EXPECT_GT(with_the_rest.guided_drafts, 9);
    EXPECT_GT(with_the_rest.saves_in_decoding, 150);
  }
}

TEST(SchedulerProperty, SoItIsWithDraftsImagesStatesAndGuidesAtOnce) {
  for (const DraftSource source : {DraftSource::ngram, DraftSource::mtp}) {
    const Coverage coverage = run_many(true, true, true, source);
    EXPECT_GT(coverage.accepted, 300);
    EXPECT_GT(coverage.encodings_resumed, 100);
    EXPECT_GT(coverage.steps_that_restore, 50);
  }
}

TEST(SchedulerProperty, SoItIsWithImages) {
  for (const bool with_guides_and_states : {false, true}) {
    const Coverage coverage = run_many(with_guides_and_states, with_guides_and_states, true);
    EXPECT_GT(coverage.batches_of_tiles, 100);
    EXPECT_GT(coverage.encodings_resumed, 500);
    EXPECT_GT(coverage.steps_that_only_encode, 500);
  }
}

TEST(SchedulerProperty, SoItIsInAPipeline) {
  run_many(false, false, false, DraftSource::none, true);
  const Coverage with_images = run_many(true, false, true, DraftSource::ngram, true);
  EXPECT_GT(with_images.encodings_resumed, 100);
  EXPECT_GT(with_images.accepted, 300);
  const Coverage with_states = run_many(true, true, false, DraftSource::mtp, true);
  EXPECT_GT(with_states.steps_that_restore, 100);
  EXPECT_GT(with_states.accepted, 300);
}

}  // namespace
}  // namespace turbo::test
