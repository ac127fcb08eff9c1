#include <gtest/gtest.h>

#include "engine/rig.h"

namespace turbo::test {
namespace {

using Counts = std::vector<int>;

// Launches all that it can, and returns the tokens in each step.
Counts fill(Rig& rig) {
  Counts counts;
  while (const std::optional<Step> step = rig.launch()) {
    int& tokens = counts.emplace_back();
    for (const StepSequence& sequence : step->sequences) tokens += sequence.token_count();
  }
  return counts;
}

// The steps that take the places of the next `count` to end.
Counts go_on(Rig& rig, int count) {
  Counts counts;
  for (int step = 0; step < count; ++step) {
    rig.commit();
    for (const int tokens : fill(rig)) counts.push_back(tokens);
  }
  return counts;
}

Counts micro_batches(const std::vector<int>& layers, int streams) {
  Rig rig(pipelined(plain_plan(200, 64), layers), 64);
  for (int i = 0; i < streams; ++i) rig.add(plain_request(4, 100, i));
  rig.step();
  const Counts first = fill(rig);
  EXPECT_EQ(go_on(rig, first.size()), first);
  return first;
}

TEST(SchedulerInAPipeline, StreamsAreSpreadEvenlyOverTheStages) {
  EXPECT_EQ(micro_batches({10, 10, 8}, 1), (Counts{1}));
  EXPECT_EQ(micro_batches({10, 10, 8}, 2), (Counts{1, 1}));
  EXPECT_EQ(micro_batches({10, 10, 8}, 4), (Counts{2, 1, 1}));
  EXPECT_EQ(micro_batches({10, 10, 8}, 30), (Counts{10, 10, 10}));
}

TEST(SchedulerInAPipeline, MicroBatchesDoNotQueueAtALongStage) {
  EXPECT_EQ(micro_batches({20, 6, 10}, 30), (Counts{15, 15}));
  EXPECT_EQ(micro_batches({30, 6}, 30), (Counts{30}));
}

TEST(SchedulerInAPipeline, MicroBatchesEvenOutWhenStreamsEnd) {
  Rig rig(pipelined(plain_plan(200, 64), {1, 1, 1}), 64);
  for (int i = 0; i < 18; ++i) rig.add(plain_request(4, 100, i));
  rig.step();
  ASSERT_EQ(fill(rig), (Counts{6, 6, 6}));
  for (RequestId id = 6; id < 18; ++id) rig.cancel(id);
  go_on(rig, 6);
  EXPECT_EQ(go_on(rig, 3), (Counts{2, 2, 2}));
}

TEST(SchedulerInAPipeline, APromptsChunksFollowOneAnotherThroughTheStages) {
  Rig rig(pipelined(plain_plan(800, 64), {1, 1, 1}), 64);
  rig.add(plain_request(32000, 2));
  EXPECT_EQ(fill(rig), Counts(3, 4096));
  rig.run();
  EXPECT_EQ(rig.answers[0].tokens, rig.solo(0).tokens);
}

}  // namespace
}  // namespace turbo::test
