// Known answers for what the ops at both ends of a step do with drafts.
#include "ops/suite.h"
#include "turbo/check/sample.h"
#include "turbo/check/step.h"

namespace turbo::test {
namespace {

using Ints = std::vector<int32_t>;

class Drafts : public BackendTest {
 protected:
  static std::unique_ptr<Backend> open_backend() { return open_prepared(GetParam(), sample_limits(8, 8)); }
};

TEST_P(Drafts, BeginStepTakesThemFromTheSlotAndPadsTheRest) {
  const auto backend = open_backend();
  Rig rig(*backend);
  const Tensor slots = rig.records<SlotState>("slots", {{62, 5, 2, {6, 7, 8}}, {3, 9}});
  const Batch batch = make_batch(rig, {{0, 0, 3, kFromSlot, 0, 2}, {1, 3, 2, kFromSlot, 2, 1}}, {1, 4, 2},
                                 {kFromSlot, kFromSlot, kFromSlot, kFromSlot, 11, 0});
  rig.run(BeginStep{batch, slots});
  EXPECT_EQ(rig.read<int32_t>(batch.token_ids), (Ints{5, 6, 7, 9, 11, 0}));
  EXPECT_EQ(rig.read<int32_t>(batch.positions), (Ints{62, 63, 64, 3, 4, kPadding}));
  EXPECT_EQ(rig.read<int32_t>(batch.cache_rows), (Ints{126, 127, 256, 131, 132, kPadding}));
  EXPECT_EQ(rig.read<BatchSequence>(batch.sequences)[0].accepted, 2);

  const Batch drafting = make_batch(rig, {{0, 0, 1, kFromSlot, 0}}, {1, 4}, {kFromSlot});
  for (int round = 0; round < 4; ++round) {
    rig.run(BeginStep{drafting, slots, round});
    EXPECT_EQ(rig.read<int32_t>(drafting.token_ids), Ints{5 + round});
    EXPECT_EQ(rig.read<int32_t>(drafting.positions), Ints{61 + round});
  }
}

TEST_P(Drafts, ARowCountsThoseThatItFollowsAndStandsAfterThem) {
  Draw draw{{4, 3.5f, 2, 9}};
  draw.row.frequency_penalty = 1.5f;
  draw.biases = {{3, 0, 11}};
  for (const bool drafting : {false, true}) {
    const auto chosen = [&](Ints drafts, int position) {
      draw.drafts = drafts;
      draw.position = position;
      return sample(*open_backend(), {draw}, 4, 0, drafting ? drafts.size() : kNoRound)[0].chosen.token;
    };
    EXPECT_EQ(chosen({}, 10), 0);
    EXPECT_EQ(chosen({0}, 10), 1);
    EXPECT_EQ(chosen({1, 0, 0}, 10), 1);
    EXPECT_EQ(chosen({1, 0, 0, 1}, 10), 2);
    EXPECT_EQ(chosen({1, 0}, 11), 3);
  }
}

TEST_P(Drafts, AcceptStopsAtTheFirstThatIsWrongThoughLaterOnesAreRight) {
  const auto backend = open_backend();
  Rig rig(*backend);
  std::vector<SampleRow> rows(4, kGreedyRow);
  for (int i = 0; i < 4; ++i) rows[i].drafts = i, rows[i].presence_penalty = 1;
  const Accept op{rig.records("rows", rows),
                  rig.records<TokenLogprob>("chosen", {{2, 0}, {2, 0}, {1, 0}, {0, 0}}),
                  rig.records<BatchSequence>("sequences", {{0, 0, 4, 10, 0, 3}}),
                  rig.records("token_ids", Ints{0, 2, 3, 1}),
                  rig.records("slots", std::vector<SlotState>(1)),
                  rig.blank("counts", DType::u16, 1, 4),
                  rig.records("next_ids", Ints(4, 7)),
                  rig.records("last_tokens", Ints{7})};
  rig.write(op.counts, std::vector<uint16_t>(4));
  rig.run(op);
  EXPECT_EQ(rig.read<int32_t>(op.chosen), (Ints{2, 0, 2, 0, kRejected, 0, kRejected, 0}));
  const SlotState slot = rig.read<SlotState>(op.slots)[0];
  EXPECT_EQ((Ints{slot.length, slot.next_token, slot.accepted}), (Ints{12, 2, 1}));
  EXPECT_EQ(rig.read<uint16_t>(op.counts), (std::vector<uint16_t>{0, 0, 2, 0}));
  EXPECT_EQ(rig.read<int32_t>(op.next_ids), (Ints{2, 2, 7, 7}));
  EXPECT_EQ(rig.read<int32_t>(op.last_tokens), Ints{1});
}

TURBO_ON_EVERY_BACKEND(Drafts);

}  // namespace
}  // namespace turbo::test
