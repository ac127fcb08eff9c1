// Decode attention on a V100, by counting. tools/check_machine_code.py counts its loads and registers.
#include "turbo/backends/cuda/attention/decode_plan.h"

#include <gtest/gtest.h>

#include <numeric>

#include "turbo/check/random.h"
#include "turbo/core/error.h"

namespace turbo::test {
namespace {

using namespace cuda::attention;

constexpr DecodePlan::Card kV100{70, 80, 72 * 1024, 32 * kMiB, 1 << 16};

struct Count {
  int64_t warps = 0;  // that have keys to read
  double bytes = 0;   // for each byte of the keys and values
};

// For sequences of one length.
Count count(const DecodePlan::Work& work, int length) {
  const DecodePlan plan(work, kV100);
  const int keys = step_keys(kV100.arch, work.dim), steps = ceil_div(length, keys);
  const int splits = plan.splits_of(steps, steps * work.sequences), head_bytes = 2 * work.dim;
  const int64_t cache = int64_t{steps} * keys * 2 * head_bytes, queries_and_out = (splits + 1) * plan.rows * head_bytes;
  const int64_t partials = splits == 1 ? 0 : 2 * splits * plan.rows * partial_bytes(work.dim);
  return {int64_t{work.sequences} * work.kv_heads * plan.row_tiles * std::min(splits * plan.warps, steps),
          plan.row_tiles * (cache + queries_and_out + partials) / (2.0 * length * head_bytes)};
}

template <class Body>
void for_each_work(const Body& body) {
  for (const int sequences : {1, 2, 7, 16, 64}) {
    for (const int kv_heads : {1, 2, 3, 4, 8, 32}) {
      for (const int group : {1, 4, 6, 7, 8, 16}) {
        for (const int dim : {64, 128, 256}) {
          SCOPED_TRACE(concat(sequences, " sequences, ", kv_heads, " KV heads, group ", group, ", dim ", dim));
          body(DecodePlan::Work{sequences, group, kv_heads, dim});
        }
      }
    }
  }
}

TEST(DecodePlan, MovesLittleMoreThanTheKeysAndValues) {
  for_each_work([](const DecodePlan::Work& work) {
    for (const int length : {2048, 4097, 16384, 131072}) EXPECT_LE(count(work, length).bytes, 1.1) << length;
  });
}

TEST(DecodePlan, FillsEightyMultiprocessors) {
  for_each_work([](const DecodePlan::Work& work) {
    // Each sequence has two splits or more, and no more than one wave holds, so less than a third of the room is left.
    EXPECT_GT(3 * count(work, 32768).warps, 2 * kV100.multiprocessors * kDecodeWarps);
  });
  for (const int kv_heads : {1, 2, 4, 8}) {
    EXPECT_EQ(count({1, 8, kv_heads, 128}, 16384).warps, kV100.multiprocessors * kDecodeWarps) << kv_heads;
  }
}

TEST(DecodePlan, TheGridHoldsEverySequencesSplits) {
  check::Random random("splits");
  for (int trial = 0; trial < 2000; ++trial) {
    std::vector<int> steps(1 + random.below(trial % 2 ? 4 : 200));
    for (int& length : steps) length = random.below(1 << random.below(15));
    DecodePlan::Card card = kV100;
    card.scratch_bytes >>= random.below(12);
    const DecodePlan plan({static_cast<int>(steps.size()), 1 + random.below(64), 1 + random.below(8), 128}, card);
    const int total = std::accumulate(steps.begin(), steps.end(), 0);
    int used = 0;
    for (const int length : steps) {
      ASSERT_GE(plan.splits_of(length, total), 1) << trial;
      used += plan.splits_of(length, total);
    }
    ASSERT_LE(used, plan.splits) << trial;
  }
}

}  // namespace
}  // namespace turbo::test
