// An index in a table is data, which validation cannot see. These plant one that is just too large.
#include "ops/suite.h"
#include "support/throws.h"
#include "turbo/check/step.h"

namespace turbo::test {
namespace {

class Guards : public BackendTest {
 protected:
  void SetUp() override {
    if (checks_from_environment() == Checks::separate) GTEST_SKIP() << "a sanitizer run has no guard bytes";
    BackendTest::SetUp();
  }
};

TEST_P(Guards, CatchAKernelThatWritesOneElementTooMany) {
  const auto backend = open_prepared(GetParam(), {4, 2, 64});
  Rig rig(*backend);
  const Tensor slots = rig.records("slots", std::vector<SlotState>(1));
  Batch batch = make_batch(rig, {{0, 0, 3, 0, 0}, {0, 3, 1, 0, 0}}, {0}, {1, 2, 3, 4});
  // Four tokens from the second on, in a batch of four. Only `positions` has no room for a fifth.
  batch.token_ids = rig.records("token_ids", std::vector<int32_t>(5)).first_rows(4);
  batch.cache_rows = rig.blank("cache_rows", DType::i32, 5, 1).first_rows(4);
  rig.run(BeginStep{batch, slots});
  rig.write<BatchSequence>(batch.sequences, {{0, 1, 4, 0, 0}, {0, 3, 1, 0, 0}});
  EXPECT_TRUE(
      throws([&] { rig.run(BeginStep{batch, slots}); }, "'positions' has 16 bytes, and was overrun at byte 16"));
}

TEST_P(Guards, CatchAPageJustPastThePool) {
  const auto backend = open_prepared(GetParam(), {1, 1, 64, 1, 64});
  Rig rig(*backend);
  RopeAndCache op;
  op.batch = make_batch(rig, {{0, 0, 1, 0, 0}}, {4}, {0});
  rig.run(BeginStep{op.batch, rig.records("slots", std::vector<SlotState>(1))});
  op.qkv = rig.floats("qkv", rig.act(), 1, std::vector<float>(3 * 64, 1));
  op.heads = 1;
  op.frequencies = rig.floats("frequencies", DType::f32, 1, {1});
  op.queries = rig.blank("queries", rig.act(), 1, 64);
  // What lands beyond the guard must still be this test's own memory.
  backend->allocator().reserve(kMiB);
  op.cache = {rig.blank("pool", DType::f16, 4, kv_page_elements(1, 64)), 1, 64, 64};
  EXPECT_TRUE(throws([&] { rig.run(op); }, "'pool' has 65536 bytes, and was overrun"));
}

TURBO_ON_EVERY_BACKEND(Guards);

}  // namespace
}  // namespace turbo::test
