// Where drafts come from, and how many the scheduler asks for. That they change no answer is a property test.
#include <gtest/gtest.h>

#include <cmath>

#include "engine/rig.h"

namespace turbo::test {
namespace {

using Tokens = std::vector<int32_t>;
using Lengths = std::vector<int>;

Tokens guesses(NgramLookup& lookup, const Tokens& tokens, int count) {
  lookup.update(tokens);
  Tokens found;
  for (int i = 0; i < count && lookup.has_guess(); ++i) found.push_back(lookup.guess(tokens, i));
  return found;
}

Tokens guesses(const Tokens& tokens, int count) {
  NgramLookup lookup;
  return guesses(lookup, tokens, count);
}

TEST(NgramLookup, NeedsThreeTokensAndPrefersALongerMatchToALaterOne) {
  EXPECT_EQ(guesses({7}, 2), Tokens{});
  EXPECT_EQ(guesses({1, 2, 3, 4, 9, 2, 3}, 2), Tokens{});
  EXPECT_EQ(guesses({1, 2, 3, 4, 1, 2, 3, 5, 6, 1, 2, 3}, 2), (Tokens{5, 6}));
  EXPECT_EQ(guesses({7, 8, 9, 1, 2, 3, 4, 1, 2, 3, 5, 7, 8, 9, 1, 2, 3}, 2), (Tokens{4, 1}));
}

TEST(NgramLookup, ARepeatGoesOnPastTheEnd) {
  EXPECT_EQ(guesses({5, 5, 5, 5}, 3), (Tokens{5, 5, 5}));
  EXPECT_EQ(guesses({1, 2, 1, 2, 1}, 5), (Tokens{2, 1, 2, 1, 2}));
}

TEST(NgramLookup, FollowsItsPlaceUntilItIsWrong) {
  NgramLookup lookup;
  Tokens tokens = {1, 2, 3, 4, 5, 6, 0, 3, 4, 5, 7, 0, 1, 2, 3};
  EXPECT_EQ(guesses(lookup, tokens, 1), Tokens{4});
  tokens.insert(tokens.end(), {4, 5});
  EXPECT_EQ(guesses(lookup, tokens, 1), Tokens{6});
  tokens.push_back(7);
  EXPECT_EQ(guesses(lookup, tokens, 2), (Tokens{0, 1}));
  tokens.push_back(9);
  EXPECT_EQ(guesses(lookup, tokens, 1), Tokens{});
}

DraftPlan costing(double token_cost, double round_cost = 0) {
  return {DraftSource::mtp, kMaxDrafts, false, 128, {}, token_cost, round_cost};
}

TEST(DraftLength, GrowsWithTheChanceAndShrinksWithTheLoad) {
  const auto length = [](double chance, int batch, const DraftPlan& plan) {
    return choose_draft_lengths(std::vector(batch, Prospect{kMaxDrafts, chance}), plan, false).front();
  };
  EXPECT_EQ(length(0.1, 1, costing(0.15)), 0);
  EXPECT_EQ(length(0.5, 1, costing(0.15)), 2);
  EXPECT_EQ(length(0.95, 1, costing(0.15)), kMaxDrafts);
  EXPECT_EQ(length(0.5, 1, costing(0.15, 0.5)), 0);
  EXPECT_EQ(length(0.5, 16, costing(0.15)), 0);
  EXPECT_EQ(length(0.99, 32, costing(0.01)), 3);  // all that the plan has room for
  EXPECT_EQ(length(0.99, 65, costing(0.01)), 0);
}

TEST(DraftLength, EachSequenceHasItsOwnUnlessTheGainIsLostToPadding) {
  std::vector<Prospect> prospects(8, {0, 0.9});
  prospects[0] = {2, 0.9};
  prospects[1] = {kMaxDrafts, 0.1};
  DraftPlan plan = costing(0.05);
  EXPECT_EQ(choose_draft_lengths(prospects, plan, true), (Lengths{2, 0, 0, 0, 0, 0, 0, 0}));
  plan.graph_widths = {2, 4, 8};
  EXPECT_EQ(choose_draft_lengths(prospects, plan, true), Lengths(8));
  plan.fixed = true;
  EXPECT_EQ(choose_draft_lengths(prospects, plan, true), (Lengths{2, kMaxDrafts, 0, 0, 0, 0, 0, 0}));
}

Plan plan_with(DraftPlan drafts, int steps_in_flight) {
  Plan plan = plain_plan(1000, 4, steps_in_flight);
  plan.drafts = drafts;
  return plan;
}

// In plain steps, as the plan estimates it.
double cost_of(const std::vector<Step>& steps, const DraftPlan& plan) {
  double cost = 0;
  for (const Step& step : steps) {
    cost += 1 + step.sequences.front().drafts.size() * plan.token_cost + step.rounds * plan.round_cost;
  }
  return cost;
}

TEST(SchedulerDrafts, AHeadThatIsAlwaysRightFillsEveryStepAndOneThatNeverIsCostsLittle) {
  for (const int steps_in_flight : {1, 2}) {
    const auto speed = [&](double hits) {
      Rig rig(plan_with(costing(0.02, 0.1), steps_in_flight), 4);
      rig.device.hits = hits;
      rig.add(plain_request(9, 2000));
      const double cost = cost_of(rig.run(), rig.plan.drafts);
      EXPECT_EQ(rig.answers[0].tokens, rig.solo(0).tokens);
      const Stats stats = rig.scheduler.stats();
      EXPECT_EQ(stats.accepted_tokens, hits * stats.drafted_tokens);
      EXPECT_GT(stats.drafted_tokens, 20);  // it is tried again now and then
      return 2000 / cost;
    };
    EXPECT_GT(speed(1), 4);
    EXPECT_GT(speed(0), 0.985);
  }
}

TEST(SchedulerDrafts, AHeadThatBecomesRightIsUsedAgain) {
  Rig rig(plan_with(costing(0.02, 0.1), 1), 4);
  rig.add(plain_request(9, 1500));
  rig.device.hits = 0;
  for (int step = 0; step < 500; ++step) rig.step();
  rig.device.hits = 1;
  EXPECT_LT(rig.run().size(), 250u);
}

TEST(SchedulerDrafts, TheLookupDraftsARepeatAndLeavesNoiseAlone) {
  DraftPlan drafts = costing(0.15);
  drafts.source = DraftSource::ngram;
  for (const int steps_in_flight : {1, 2}) {
    Rig rig(plan_with(drafts, steps_in_flight), 4);
    Request repeating = plain_request(9, 800);
    for (int token = 1; token < kFakeVocabulary.token_limit; ++token) repeating.logit_bias[token] = -INFINITY;
    rig.add(repeating);
    EXPECT_LT(rig.run().size(), 115u);
    rig.add(plain_request(1000, 2000, 1));
    EXPECT_LT(cost_of(rig.run(), drafts), 2000 / 0.99);
  }
}

TEST(SchedulerDrafts, AStreamThatItsDraftsInFlightMayFinishIsNotHeldUpByAFullChunk) {
  DraftPlan drafts = costing(0.02);
  drafts.fixed = true;
  drafts.most = 3;
  Rig rig(plan_with(drafts, 2), 4);
  rig.device.hits = 0;
  rig.add(plain_request(9, 6));
  for (int step = 0; step < 2; ++step) rig.step();
  ASSERT_EQ(rig.launch().value().sequences.at(0).drafts.size(), 3u);
  rig.add(plain_request(3000, 1, 1));
  const Step ahead = rig.launch().value();
  ASSERT_EQ(ahead.sequences.size(), 1u);
  EXPECT_EQ(ahead.sequences[0].token_count(), rig.plan.busy_prefill_chunk);
}

TEST(SchedulerDrafts, AStepWithAPromptHasNone) {
  Rig rig(plan_with(costing(0.02), 1), 4);
  rig.add(plain_request(9, 100));
  for (int step = 0; step < 2; ++step) rig.step();
  EXPECT_FALSE(rig.step().sequences[0].drafts.empty());
  rig.add(plain_request(9, 100, 1));
  const Step mixed = rig.step();
  EXPECT_EQ(mixed.sequences[0].drafts.size() + mixed.rounds, 0u);
}

}  // namespace
}  // namespace turbo::test
