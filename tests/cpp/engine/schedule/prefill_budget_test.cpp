#include "turbo/engine/schedule/prefill_budget.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

namespace turbo::test {
namespace {

using Counts = std::vector<int>;

Plan plan_with(int chunk = 8192, int busy_chunk = 512) {
  Plan plan;
  plan.prefill_chunk = chunk;
  plan.busy_prefill_chunk = busy_chunk;
  plan.step_tokens = std::max(chunk, busy_chunk + 255);
  return plan;
}

std::vector<Prefill> fresh(const Counts& lengths) {
  std::vector<Prefill> prefills;
  for (const int length : lengths) prefills.push_back({0, length, length});
  return prefills;
}

int total(const Counts& chunks) { return std::accumulate(chunks.begin(), chunks.end(), 0); }

struct Waits {
  double mean = 0, longest = 0;
};

// For first tokens, where a step takes as long as its tokens and `overhead` more.
Waits waits_in_burst(const Counts& lengths, const Plan& plan, int overhead) {
  Waits waits;
  int decoding = 0;
  for (std::vector<Prefill> left = fresh(lengths); !left.empty();) {
    const Counts chunks = choose_chunks(left, plan, {decoding > 0, decoding});
    waits.longest += overhead + decoding + total(chunks);
    for (size_t i = left.size(); i-- > 0;) {
      left[i].reach = left[i].remaining -= chunks[i];
      if (left[i].remaining > 0) continue;
      left.erase(left.begin() + i);
      waits.mean += waits.longest / lengths.size();
      ++decoding;
    }
  }
  return waits;
}

TEST(PrefillBudget, LongPromptsShareOneBusyChunk) {
  for (const int decoding : {0, 128}) {
    EXPECT_EQ(choose_chunks(fresh({5000, 5000, 4000}), plan_with(), {true, decoding}), (Counts{512, 0, 0}));
    EXPECT_EQ(choose_chunks(fresh({5000, 600, 600}), plan_with(), {true, decoding}), (Counts{256, 256, 0}));
    EXPECT_EQ(total(choose_chunks(fresh(Counts(50, 513)), plan_with(), {true, decoding})), 512);
  }
}

TEST(PrefillBudget, SoDoTheEndOfOneAndTheStartOfTheNext) {
  for (int decoding = 0; decoding < 256; ++decoding) {
    const Counts chunks = choose_chunks({{4096, 380, 380}, {0, 5000, 5000}}, plan_with(), {true, decoding});
    EXPECT_EQ(chunks, (Counts{380, 132 - decoding % 128}));
  }
}

TEST(PrefillBudget, ABusyStepFillsWholeTilesAndStaysWithinAChunk) {
  for (int decoding = 0; decoding < 256; ++decoding) {
    for (const Counts& lengths : {Counts{5000}, Counts{500, 5000}}) {
      const int tokens = total(choose_chunks(fresh(lengths), plan_with(), {true, decoding}));
      EXPECT_TRUE(tokens > 384 && tokens <= 512 && (tokens + decoding) % 128 == 0) << tokens << " + " << decoding;
    }
  }
  EXPECT_EQ(choose_chunks(fresh({5000}), plan_with(8192, 200), {true, 3}), Counts{200});
}

TEST(PrefillBudget, ALongPromptGetsAFullChunkWhenNoStreamWaits) {
  EXPECT_EQ(choose_chunks(fresh({20000}), plan_with(), {}), Counts{8192});
  EXPECT_EQ(choose_chunks(fresh({3000, 96}), plan_with(), {}), (Counts{3000, 96}));
}

TEST(PrefillBudget, ABurstWaitsLessThanInFullStepsAndEndsLittleLater) {
  for (const int overhead : {64, 128}) {
    const Counts burst(64, 128);
    const Waits waits = waits_in_burst(burst, plan_with(), overhead);
    const Waits at_once = waits_in_burst(burst, plan_with(8192, 8192), overhead);
    EXPECT_EQ(at_once.mean, 8192 + overhead);
    EXPECT_LT(waits.mean, 0.65 * at_once.mean);
    EXPECT_LT(waits.longest, 1.2 * at_once.longest);
  }
}

TEST(PrefillBudget, ABurstsStepsFillWholeTiles) {
  for (const int decoding : {0, 7, 130}) {
    const int tokens = total(choose_chunks(fresh(Counts(100, 90)), plan_with(), {decoding > 0, decoding}));
    EXPECT_GT(tokens, 1024);
    EXPECT_EQ((tokens + decoding) % 256, 0);
  }
}

TEST(PrefillBudget, TheEncodersWorkComesOutOfTheChunk) {
  EXPECT_EQ(choose_chunks(fresh({5000}), plan_with(), {true, 1, 128}), Counts{383});
  EXPECT_EQ(choose_chunks(fresh({20000}), plan_with(), {false, 0, 4096}), Counts{4096});
  EXPECT_EQ(choose_chunks(fresh({300}), plan_with(), {false, 0, 4096}), Counts{300});
}

TEST(PrefillBudget, AStepNeverOverflowsAndTheOldestPromptIsAlwaysInIt) {
  std::mt19937 bits(0);
  const auto up_to = [&](int64_t most) { return static_cast<int>(bits() % (most + 1)); };
  for (int run = 0; run < 5000; ++run) {
    const int chunk = 1 + up_to(1 << up_to(20));
    const Plan plan = plan_with(chunk, 1 + up_to(chunk - 1));
    StepLoad load{up_to(1) == 1};
    load.decoding = load.busy ? up_to(255) : 0;
    load.encoded = up_to(encoder_share(plan, load.busy));
    std::vector<Prefill> prefills(1 + up_to(40));
    for (Prefill& prefill : prefills) {
      prefill = {up_to(1 << up_to(23)), 1 + up_to(1 << up_to(23))};
      prefill.reach = up_to(1) ? prefill.remaining : up_to(prefill.remaining);
    }
    const Counts chunks = choose_chunks(prefills, plan, load);
    ASSERT_LE(total(chunks), std::min<int64_t>(chunk - load.encoded, plan.step_tokens - load.decoding));
    ASSERT_EQ(chunks.front() > 0, prefills.front().reach > 0);
    for (size_t i = 0; i < chunks.size(); ++i) ASSERT_TRUE(chunks[i] >= 0 && chunks[i] <= prefills[i].reach);
  }
}

}  // namespace
}  // namespace turbo::test
