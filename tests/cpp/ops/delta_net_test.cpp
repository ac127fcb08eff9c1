#include "turbo/check/delta_net.h"

#include <cmath>

#include "ops/suite.h"
#include "support/throws.h"
#include "turbo/check/compare.h"
#include "turbo/check/step.h"

namespace turbo::test {
namespace {

// One head of 8 x 8, in blocks of one unit. The convolution passes the query and key on, and takes the value from the
// token before. Inputs are so large that silu changes none.
class SmallDeltaNet : public BackendTest {
 protected:
  static constexpr DeltaNetShape kShape{1, 1, 8, 8};
  static constexpr int kUnits = 8 + kConvolutionTaps;

  struct Token {
    int query, key;  // the one dimension that each has
    float first_value, second_value;
  };

  void SetUp() override {
    BackendTest::SetUp();
    if (IsSkipped()) return;
    OpLimits limits;
    limits.tokens = 4;
    limits.sequences = limits.recurrent_heads = 1;
    backend_ = open_prepared(GetParam(), limits);
    rig_ = std::make_unique<Rig>(*backend_);
  }

  // Beta and the decay are both a half.
  DeltaNet op_for(const std::vector<Token>& tokens, int start, const Tensor& pool) {
    const int count = tokens.size();
    std::vector<float> inputs(count * kShape.input_width()), taps(kConvolutionTaps * kShape.channels());
    for (int t = 0; t < count; ++t) {
      float* input = &inputs[t * kShape.input_width()];
      input[kShape.query(0) + tokens[t].query] = input[kShape.key(0) + tokens[t].key] = 32;
      input[kShape.value(0)] = tokens[t].first_value;
      input[kShape.value(0) + 1] = tokens[t].second_value;
      std::fill_n(input + kShape.gate(0), 8, 32.0f);
    }
    std::fill_n(&taps[3 * kShape.channels()], 16, 1.0f);
    std::fill_n(&taps[2 * kShape.channels() + kShape.value(0)], 8, 1.0f);
    Rig& rig = *rig_;
    DeltaNet op{rig.floats("inputs", rig.act(), count, inputs),
                kShape,
                rig.floats("taps", DType::f32, kConvolutionTaps, taps),
                rig.floats("log_rates", DType::f32, 1, {0}),
                rig.floats("step_biases", DType::f32, 1, {0}),
                rig.floats("norm", DType::f32, 1, std::vector<float>(8, 1 / (32 * std::sqrt(8.0f)))),
                1e-6f,
                make_batch(rig, {{0, 0, count, start, 0}}, {0}, std::vector<int32_t>(count)),
                {pool, 0},
                rig.blank("out", rig.act(), count, 8)};
    op.batch.states = rig.records("states", Random("blocks").permutation(kUnits)).view(DType::i32, 1, kUnits);
    return op;
  }

  Tensor new_pool() { return rig_->blank("pool", DType::f16, kUnits, 2 * kStateUnit); }

  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Rig> rig_;
};

TEST_P(SmallDeltaNet, DecaysCorrectsAndReadsItsStateInOneStepOrMany) {
  // Row 0 of the state goes (0, 0), (48, 0), (12, 16) and (6, 8). The last token writes row 1, and reads row 0.
  const std::vector<Token> tokens = {{0, 0, 96, 0}, {0, 0, 0, 32}, {0, 0, 64, 64}, {0, 1, 0, 0}};
  std::vector<float> expected(4 * 8);  // the norm's weights leave each read-out a length of 1
  expected[8] = 1;
  expected[16] = expected[24] = 0.6f;
  expected[17] = expected[25] = 0.8f;
  for (const int step : {4, 2, 1}) {
    const Tensor pool = new_pool();
    std::vector<float> found;
    for (int start = 0; start < 4; start += step) {
      const DeltaNet op = op_for({tokens.begin() + start, tokens.begin() + start + step}, start, pool);
      rig_->run(op);
      for (const float value : rig_->read_floats(op.out)) found.push_back(value);
    }
    compare(concat("steps of ", step), found, expected, 8, [](int64_t, int64_t) { return 2 * kUnitF16; });
  }
}

TEST_P(SmallDeltaNet, AStateThatOutgrowsItsBlocksIsRefused) {
  DeltaNet op = op_for({{0, 0, 0, 0}}, 0, new_pool());
  op.state.first_unit = 1;
  EXPECT_TRUE(throws<Error>([&] { rig_->run(op); }, "within the 12 that a sequence's blocks hold, found 12 from 1"));
  op.batch.states = {};
  EXPECT_TRUE(throws<Error>([&] { rig_->run(op); }, "DeltaNet: states: expected"));
}

TURBO_ON_EVERY_BACKEND(SmallDeltaNet);

TEST(CpuDeltaNet, IsBitIdenticalInAnyStepsBlocksAndCompany) {
  const auto outputs = [](std::vector<std::vector<int>> steps, int block_units) {
    const DeltaNetShape shape{2, 6, 128, 72};
    const DeltaNetCheck check({"", shape, steps, block_units});
    const std::vector<float> all = check.compute(*open_prepared(BackendKind::cpu, check.limits()));
    std::vector<float> of_first_sequence;
    auto row = all.begin();
    for (const std::vector<int>& counts : steps) {
      of_first_sequence.insert(of_first_sequence.end(), row, row + counts[0] * shape.value_width());
      for (const int count : counts) row += std::abs(count) * shape.value_width();
    }
    return of_first_sequence;
  };
  const std::vector<float> whole = outputs({{40}}, 1000);
  EXPECT_EQ(outputs(std::vector(40, std::vector{1}), 1), whole);
  EXPECT_EQ(outputs({{1, kPadding, 7}, {2, 0, 1}, {0, 0, 3}, {3, 0, 0}, {34, 0, 5}}, 37), whole);
}

// A state that kept a trace of a wrong draft, or lost a right one, would change every later token.
TEST(DeltaNetDrafts, ThoseThatAreRightGiveWhatPlainStepsDo) {
  const std::vector<int> counts = {9, 4, 4, 2, 1, 4, 3, 4}, right = {3, 0, 1, 2, 2, 3};
  const std::vector<int> standing = {9, 4, 1, 2, 1, 3, 3, 4};
  std::vector<std::vector<int>> steps;
  for (const int count : counts) steps.push_back({count});
  const DeltaNetCheck plain({"", {2, 4, 24, 72}, {{27}}}),
      drafted({"", {2, 4, 24, 72, 3}, steps, 5, 1, -3, false, right});
  for (const BackendKind kind : {BackendKind::reference, BackendKind::cpu}) {
    const std::vector<float> all = drafted.compute(*open_prepared(kind, drafted.limits()));
    std::vector<float> found;
    for (size_t step = 0, first = 0; step < counts.size(); first += counts[step++] * 4 * 72) {
      found.insert(found.end(), all.begin() + first, all.begin() + first + standing[step] * 4 * 72);
    }
    // The reference works in doubles, and a saved update is rounded to floats.
    compare("out", found, plain.compute(*open_prepared(kind, plain.limits())), 4 * 72,
            [&](int64_t, int64_t) { return kind == BackendKind::cpu ? 0 : 256 * kUnitF32; });
  }
}

}  // namespace
}  // namespace turbo::test
