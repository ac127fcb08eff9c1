#include "turbo/check/sample.h"

#include <cmath>
#include <limits>
#include <set>

#include "ops/suite.h"

namespace turbo::test {
namespace {

using Tokens = std::set<int32_t>;

Draw with_chances(const std::vector<float>& chances) {
  Draw draw;
  for (const float chance : chances) draw.logits.push_back(std::log(chance) + 3);
  draw.row.temperature = 1;
  return draw;
}

class Sampling : public BackendTest {
 protected:
  std::vector<Outcome> run(const std::vector<Draw>& draws, int token_limit = 0) {
    const int vocabulary = draws[0].logits.size();
    const auto backend = open_prepared(GetParam(), sample_limits(draws.size(), vocabulary));
    return sample(*backend, draws, token_limit > 0 ? token_limit : vocabulary);
  }

  Outcome one(const Draw& draw, int token_limit = 0) { return run({draw}, token_limit)[0]; }

  // How often each token wins, as `vary` changes the draw.
  std::vector<int> tally(const Draw& draw, int count, void (*vary)(Draw&, int)) {
    std::vector<Draw> draws(count, draw);
    for (int i = 0; i < count; ++i) vary(draws[i], i);
    std::vector<int> wins(draw.logits.size());
    for (const Outcome& outcome : run(draws)) ++wins.at(outcome.chosen.token);
    return wins;
  }

  // With 100 seeds, a token whose chance is 1 in 8 is missed once in 600,000 times.
  Tokens winners(const Draw& draw) {
    const std::vector<int> wins = tally(draw, 100, [](Draw& varied, int i) { varied.row.seed_low = i; });
    Tokens tokens;
    for (size_t token = 0; token < wins.size(); ++token) {
      if (wins[token] > 0) tokens.insert(token);
    }
    return tokens;
  }
};

TEST_P(Sampling, GreedyTakesTheLowestOfTheBestAndAdvancesItsSlot) {
  Draw draw = with_chances({0.1f, 0.4f, 0.1f, 0.4f});
  draw.row.temperature = 0;
  draw.position = 77;
  const Outcome outcome = one(draw);
  EXPECT_EQ(outcome.chosen.token, 1);
  EXPECT_NEAR(outcome.chosen.logprob, std::log(0.4), 1e-6);
  EXPECT_EQ(outcome.slot.length, 77);
  EXPECT_EQ(outcome.slot.next_token, 1);
  EXPECT_EQ(outcome.counts, std::vector<uint16_t>(4));
}

TEST_P(Sampling, LogprobsAreTheModelsOwnAndStayBelowTheTokenLimit) {
  Draw draw = with_chances({0.05f, 0.2f, 0.1f, 0.1f, 0.55f});
  draw.row.temperature = 0.01f;
  draw.row.logprobs = 2;
  draw.biases = {{0, 10, 0}, {4, 50, 0}};
  const Outcome outcome = one(draw, 4);
  EXPECT_EQ(outcome.chosen.token, 0);
  EXPECT_NEAR(outcome.chosen.logprob, std::log(0.05), 1e-6);
  ASSERT_EQ(outcome.best.size(), 2u);
  EXPECT_EQ(outcome.best[0].token, 1);
  EXPECT_NEAR(outcome.best[0].logprob, std::log(0.2), 1e-6);
  EXPECT_EQ(outcome.best[1].token, 2);
}

TEST_P(Sampling, TopKKeepsTies) {
  Draw draw = with_chances({0.2f, 0.19f, 0.21f, 0.2f, 0.19f});
  draw.row.top_k = 2;
  EXPECT_EQ(winners(draw), (Tokens{0, 2, 3}));
}

TEST_P(Sampling, TopKRanksByLogitWhenEveryWeightRoundsToOne) {
  Draw draw = with_chances({0.1f, 0.3f, 0.2f, 0.4f});
  draw.row.temperature = 1e30f;
  draw.row.top_k = 2;
  EXPECT_EQ(winners(draw), (Tokens{1, 3}));
}

TEST_P(Sampling, TopPKeepsTheTokenThatCrossesItAndMeasuresWhatTopKLeft) {
  Draw draw = with_chances({0.15f, 0.4f, 0.25f, 0.2f});
  draw.row.top_p = 0.7f;
  EXPECT_EQ(winners(draw), (Tokens{1, 2, 3}));
  draw.row.top_k = 3;
  EXPECT_EQ(winners(draw), (Tokens{1, 2}));  // 0.65 of 0.85
}

TEST_P(Sampling, MinPIsAShareOfTheBestAfterTemperature) {
  Draw draw = with_chances({0.1f, 0.4f, 0.3f, 0.2f});
  draw.row.min_p = 0.4f;
  EXPECT_EQ(winners(draw), (Tokens{1, 2, 3}));
  draw.row.temperature = 0.5f;
  EXPECT_EQ(winners(draw), (Tokens{1, 2}));
}

TEST_P(Sampling, ATinyTemperatureOrTopPIsGreedy) {
  for (const float tiny : {1e-4f, 1e-30f, std::numeric_limits<float>::denorm_min()}) {
    Draw cold = with_chances({0.3f, 0.36f, 0.34f}), narrow = cold;
    cold.row.temperature = narrow.row.top_p = tiny;
    EXPECT_EQ(winners(cold), Tokens{1}) << tiny;
    EXPECT_EQ(winners(narrow), Tokens{1}) << tiny;
  }
}

TEST_P(Sampling, ThePromptCountsForRepetitionButNotForPresence) {
  Draw repetition{{4, 3, 2.5f}};
  repetition.counts = {kInPrompt, 2, 0};
  Draw presence = repetition, frequency = repetition;
  repetition.row.repetition_penalty = 2;     // 2, 1.5, 2.5
  presence.row.presence_penalty = 5;         // 4, -2, 2.5
  frequency.row.frequency_penalty = -0.75f;  // 4, 4.5, 2.5
  const std::vector<Outcome> outcomes = run({repetition, presence, frequency});
  EXPECT_EQ(outcomes[0].counts, (std::vector<uint16_t>{kInPrompt, 2, 1}));
  EXPECT_EQ(outcomes[1].counts, (std::vector<uint16_t>{kInPrompt + 1, 2, 0}));
  EXPECT_EQ(outcomes[2].counts, (std::vector<uint16_t>{kInPrompt, 3, 0}));
}

TEST_P(Sampling, ACountSaturates) {
  Draw draw{{9, 0}};
  draw.row.presence_penalty = 1;
  draw.counts = {kCountMask, 0};
  EXPECT_EQ(one(draw).counts, draw.counts);
}

TEST_P(Sampling, APenaltyThatOverflowsStillPicksATokenAndHonoursBans) {
  Draw draw{{1, 50, 60, 2}};
  draw.row.temperature = 1;
  draw.row.repetition_penalty = 2e-38f;
  draw.counts = {0, 1, 1, 0};
  draw.biases = {{1, -INFINITY, 0}};
  EXPECT_EQ(winners(draw), Tokens{2});
  draw.row.top_p = 0.9f;
  EXPECT_EQ(winners(draw), Tokens{2});
}

TEST_P(Sampling, ABanEndsAtItsPosition) {
  Draw draw{{1, 5}};
  draw.biases = {{1, 0, 20}};
  draw.position = 19;
  EXPECT_EQ(one(draw).chosen.token, 0);
  draw.position = 20;
  EXPECT_EQ(one(draw).chosen.token, 1);
}

TEST_P(Sampling, AMaskComesBeforeTheFiltersAndLeavesLogprobsAlone) {
  Draw draw = with_chances({0.5f, 0.08f, 0.3f, 0.07f, 0.05f});
  draw.mask = {0b11010};
  draw.biases = {{0, 50, 0}};
  EXPECT_EQ(winners(draw), (Tokens{1, 3, 4}));
  draw.row.top_p = 0.7f;
  EXPECT_EQ(winners(draw), (Tokens{1, 3}));  // 0.15 of 0.2
  draw.row.top_k = draw.row.logprobs = 1;
  const Outcome outcome = one(draw);
  EXPECT_EQ(outcome.chosen.token, 1);
  EXPECT_NEAR(outcome.chosen.logprob, std::log(0.08), 1e-6);
  EXPECT_EQ(outcome.best.at(0).token, 0);
}

TEST_P(Sampling, EachRowHasItsOwnMaskWhoseLowBitsComeFirst) {
  std::vector<Draw> draws(5, Draw{std::vector<float>(70)});
  draws[0].mask = {0x80000000, 0, 0};
  draws[2].mask = {0, 2, 0};
  draws[3].mask = {0, 0, 4};
  draws[4].mask = {0, 0, ~7u};  // all beyond the token limit
  const std::vector<Outcome> outcomes = run(draws, 67);
  const int32_t tokens[] = {31, 0, 33, 66, kNothingAllowed};
  for (int i = 0; i < 5; ++i) EXPECT_EQ(outcomes[i].chosen.token, tokens[i]);
}

TEST_P(Sampling, ABadRowFailsAlone) {
  const Draw good{{1, 5, 0}}, beyond_limit{{1, 5, NAN}}, infinite{{-INFINITY, 5, 0}};
  Draw banned = good, padding = good;
  banned.row.temperature = 1;
  banned.biases = {{0, -INFINITY, 0}, {1, 0, 99}};
  padding.row.sequence = kPadding;
  const std::vector<Outcome> outcomes = run({beyond_limit, infinite, banned, good, padding}, 2);
  const int32_t tokens[] = {kNotFinite, kNotFinite, kNothingAllowed, 1};
  for (int i = 0; i < 4; ++i) {
    EXPECT_EQ(outcomes[i].chosen.token, tokens[i]);
    EXPECT_EQ(outcomes[i].slot.length, good.position);
    EXPECT_EQ(outcomes[i].slot.next_token, std::max(tokens[i], 0));
  }
  EXPECT_EQ(outcomes[4].slot.length, -1);
  EXPECT_TRUE(std::isnan(outcomes[4].chosen.logprob));
}

TEST_P(Sampling, TokensComeUpAsOftenAsTheirChances) {
  constexpr int kDraws = 1500;
  constexpr double kCritical = 25.7;  // chi-square with 5 degrees of freedom passes it once in 10,000 times
  const std::vector<float> chances = {0.02f, 0.4f, 0.08f, 0.25f, 0.1f, 0.15f};
  Draw draw = with_chances(chances);
  for (float& logit : draw.logits) logit *= 0.7f;
  draw.row.temperature = 0.7f;
  const auto chi_square = [&](void (*vary)(Draw&, int)) {
    const std::vector<int> wins = tally(draw, kDraws, vary);
    double sum = 0;
    for (size_t i = 0; i < wins.size(); ++i) sum += std::pow(wins[i] - kDraws * chances[i], 2) / (kDraws * chances[i]);
    return sum;
  };
  EXPECT_LT(chi_square([](Draw& varied, int i) { varied.position = 1 + i; }), kCritical);
  EXPECT_LT(chi_square([](Draw& varied, int i) { (i % 2 ? varied.row.seed_low : varied.row.seed_high) = i; }),
            kCritical);
}

TURBO_ON_EVERY_BACKEND(Sampling);

}  // namespace
}  // namespace turbo::test
