// Cases that can be worked out on paper. They pin the reference, which all other cases trust.
#include <cmath>

#include "ops/suite.h"
#include "turbo/check/compare.h"
#include "turbo/check/step.h"

namespace turbo::test {
namespace {

using Floats = std::vector<float>;
using Ints = std::vector<int32_t>;

class KnownAnswers : public BackendTest {
 protected:
  Rig& rig() {
    if (!rig_) {
      backend_ = open_prepared(GetParam(), {8, 4, 256, 4, 8, 8, 64, 128});
      rig_ = std::make_unique<Rig>(*backend_);
    }
    return *rig_;
  }

  Matrix load(const HostMatrix& host) {
    Matrix matrix = rig().backend().create_matrix("matrix", host.shape);
    rig().backend().write_rows(matrix, host);
    return matrix;
  }

  KvCache blank_cache(int kv_heads) {
    const int stored_dim = rig().backend().footprint().stored_head_dim(8);
    return {rig().blank("cache", DType::f16, 2, kv_page_elements(kv_heads, stored_dim)), kv_heads, 8, stored_dim};
  }

  // One sequence of heads of 8, from position `start` on.
  RopeAndCache rope(int heads, int kv_heads, int start, const Floats& qkv, const Floats& frequencies) {
    const int tokens = qkv.size() / 8 / (heads + 2 * kv_heads);
    RopeAndCache op;
    op.batch = make_batch(rig(), {{0, 0, tokens, start, 0}}, {1}, Ints(tokens));
    rig().run(BeginStep{op.batch, rig().records("slots", std::vector<SlotState>(1))});
    op.qkv = rig().floats("qkv", rig().act(), tokens, qkv);
    op.heads = heads;
    op.frequencies = rig().floats("frequencies", DType::f32, 1, frequencies);
    op.cache = blank_cache(kv_heads);
    op.queries = rig().blank("queries", rig().act(), tokens, heads * op.cache.stored_dim);
    return op;
  }

  // To within a few roundings to fp16. Only the tensor's leading values are compared.
  void expect_near(const Tensor& tensor, const Floats& expected) {
    Floats found = rig().read_floats(tensor);
    found.resize(expected.size());
    compare("result", found, expected, 1,
            [&](int64_t i, int64_t) { return 3 * kUnitF16 * std::abs(expected[i]) + 1e-6; });
  }

 private:
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Rig> rig_;
};

TEST_P(KnownAnswers, BeginStepContinuesFromSlotsAndFollowsPageTables) {
  const Batch batch = make_batch(rig(), {{1, 0, 1, kFromSlot, 0}, {kPadding, 1, 1, kFromSlot, 0}, {0, 2, 2, 63, 2}},
                                 {9, 5, 3, 7}, {kFromSlot, 0, 11, 12});
  rig().run(BeginStep{batch, rig().records<SlotState>("slots", {{1, 2}, {70, 42}})});
  EXPECT_EQ(rig().read<int32_t>(batch.token_ids), (Ints{42, 0, 11, 12}));
  EXPECT_EQ(rig().read<int32_t>(batch.positions), (Ints{70, kPadding, 63, 64}));
  EXPECT_EQ(rig().read<int32_t>(batch.cache_rows), (Ints{5 * 64 + 6, kPadding, 3 * 64 + 63, 7 * 64}));
  const std::vector<BatchSequence> sequences = rig().read<BatchSequence>(batch.sequences);
  EXPECT_EQ((Ints{sequences[0].start, sequences[1].start, sequences[2].start}), (Ints{70, 0, 63}));
}

TEST_P(KnownAnswers, RmsNormPicksRowsAndAddsEpsilonUnderTheRoot) {
  const Floats x = {0, 0, 0, 0, 0, 0, 0, 0, 6, -6, 0, 0, 0, 0, 0, 0};  // the second row's mean square is 9
  const RmsNorm op{rig().floats("x", DType::f32, 2, x), rig().records("rows", Ints{1}),
                   rig().floats("weight", DType::f32, 1, {1, 2, 3, 4, 5, 6, 7, 8}), 7,
                   rig().blank("out", rig().act(), 1, 8)};
  rig().run(op);
  expect_near(op.out, {1.5, -3, 0, 0, 0, 0, 0, 0});
}

TEST_P(KnownAnswers, GatherColumnsGivesZeroForANegativeColumn) {
  const GatherColumns op{rig().floats("x", rig().act(), 1, {1, 2, 3, 4, 5, 6, 7, 8}),
                         rig().records("columns", Ints{7, -1, 0, 0, 3, -1, 1, 2}).view(DType::i32, 1, 8),
                         rig().blank("out", rig().act(), 1, 8)};
  rig().run(op);
  expect_near(op.out, {8, 0, 1, 1, 4, 0, 2, 3});
}

TEST_P(KnownAnswers, QuantizedWeightsAreIntegerMinusZeroTimesScale) {
  const std::vector<uint8_t> bytes(64, 0xc1), zeros = {3, 13};
  const Floats scales = {0.5, -2};
  const auto expect_row = [&](int bits, bool has_zeros, const Floats& first_group, const Floats& second_group) {
    const Matrix matrix = load({{1, 64, {DType::f32, bits, 32, has_zeros}},
                                Tensor::host(bytes.data(), DType::u8, 1, 64 * bits / 8),
                                Tensor::host(scales.data(), DType::f32, 1, 2),
                                has_zeros ? Tensor::host(zeros.data(), DType::u8, 1, 2) : Tensor{},
                                {}});
    const Embed op{&matrix, rig().records("ids", Ints{0}), rig().blank("out", DType::f32, 1, 64)};
    rig().run(op);
    expect_near(op.out, first_group);
    expect_near(op.out.slice_columns(32, 32), second_group);
  };
  expect_row(4, true, {-1, 4.5}, {24, 2});  // the integers are 1, 12, 1, 12 and so on
  expect_row(4, false, {-3.5, 2}, {14, -8});
  expect_row(8, true, {95, 95}, {-360, -360});  // they are all 193
  expect_row(8, false, {32.5, 32.5}, {-130, -130});
}

TEST_P(KnownAnswers, LinearScalesTheProductButNotTheBias) {
  const Floats weights = {1, 0, 0, 0, 0, 0, 0, -1, 0, 1, 1, 0, 0, 0, 0, 0}, bias = {15, -7};
  const Matrix matrix = load({{2, 8, {DType::f32}},
                              Tensor::host(weights.data(), DType::f32, 2, 8),
                              {},
                              {},
                              Tensor::host(bias.data(), DType::f32, 2, 1)});
  const Tensor x = rig().floats("x", rig().act(), 1, {1, 2, 3, 4, 5, 6, 7, 8});
  const auto expect_out = [&](Epilogue epilogue, DType dtype, const Floats& before, const Floats& after) {
    const Tensor out = rig().floats("out", dtype, 1, before);
    const bool gated = epilogue == Epilogue::swiglu || epilogue == Epilogue::swiglu_onto;
    rig().run(Linear{x, &matrix, epilogue, out, 2, gated ? 0.5f : 1});
    expect_near(out, after);
  };
  constexpr float kSiluOf1 = 0.7310586f, kSiluOfMinus2 = -0.2384058f;
  expect_out(Epilogue::store, rig().act(), {NAN, NAN}, {1, 3});  // 2 * -7 + 15, and 2 * 5 - 7
  expect_out(Epilogue::add, DType::f32, {100, 200}, {101, 203});
  expect_out(Epilogue::swiglu, rig().act(), {NAN}, {0.5f * kSiluOf1 * 3});
  expect_out(Epilogue::swiglu_onto, rig().act(), {-2, 1}, {0.5f * kSiluOfMinus2, 0.5f * kSiluOf1 * 3});
}

TEST_P(KnownAnswers, RopeTurnsSplitHalvesAndPassesTheRestThrough) {
  Floats qkv = {1, 2, 3, 4, 5, 6, 7, 8};
  qkv.resize(24);
  // At position 2, the pair (0, 2) makes a quarter turn and the pair (1, 3) a half turn.
  RopeAndCache op = rope(1, 1, 2, qkv, {0.78539816f, 1.57079633f});
  op.rope_scale = 2;
  rig().run(op);
  expect_near(op.queries, {-6, -4, 2, -8, 5, 6, 7, 8});
}

TEST_P(KnownAnswers, RopeTurnsEachPairByThePositionOnItsAxis) {
  Floats qkv = {1, 2, 3, 4, 5, 6, 7, 8};
  qkv.resize(24);
  // From position 5, the three pairs make two quarter turns, none and one.
  RopeAndCache op = rope(1, 1, 5, qkv, Floats(3, 1.57079633f));
  op.batch.rope_shifts = rig().records("rope_shifts", Ints{-3, -5, -4}).view(DType::i32, 1, kRopeAxes);
  op.sections = {1, 1};
  rig().run(op);
  expect_near(op.queries, {-1, 2, -6, -4, 5, 3, 7, 8});
}

TEST_P(KnownAnswers, RopeNormalizesBeforeItTurns) {
  Floats qkv = {6, 0, 0, 0, 0, 0, 0, -6};
  qkv.resize(24);
  RopeAndCache op = rope(1, 1, 1, qkv, {1.57079633f});
  op.q_norm = op.k_norm = rig().floats("norm", DType::f32, 1, {2, 100, 1, 1, 1, 1, 1, 4});
  op.epsilon = 7;
  rig().run(op);
  expect_near(op.queries, {0, 3, 0, 0, 0, 0, 0, -6});
}

TEST_P(KnownAnswers, AttentionIsCausalGroupedAndWindowed) {
  // Only each head's last dimension is set. Scaled by ln 2, a score of 1 doubles a key's weight.
  const Floats last = {
      // 4 queries, 2 keys, 2 values
      1, 0, 1, -1, 0, 1, 3,  30,  //
      1, 0, 1, -1, 1, 0, 6,  60,  //
      1, 0, 1, -1, 2, 0, 12, 120,
  };
  Floats qkv(last.size() * 8);
  for (size_t head = 0; head < last.size(); ++head) qkv[head * 8 + 7] = last[head];
  const auto expect_out = [&](int window, const Floats& expected_last) {
    const Tensor out = rig().blank("out", rig().act(), 3, 32);
    rig().run(Attention{rope(4, 2, 0, qkv, {1}), std::log(2.0f), window, {}, out});
    Floats expected(expected_last.size() * 8);
    for (size_t head = 0; head < expected_last.size(); ++head) expected[head * 8 + 7] = expected_last[head];
    expect_near(out, expected);
  };
  expect_out(0, {3, 3, 30, 30, 5, 4.5, 40, 50, 9, 7, 60, 78});
  expect_out(2, {3, 3, 30, 30, 5, 4.5, 40, 50, 10, 9, 90, 90});
}

TEST_P(KnownAnswers, AttentionIsGatedByASigmoid) {
  const Tensor gate = rig().floats("gate", rig().act(), 1, {0, 65504, -65504, 1, -1, 0, 0, 0});
  const Tensor out = rig().blank("out", rig().act(), 1, 8);
  rig().run(Attention{rope(1, 1, 0, Floats(24, 2), {1}), 1, 0, gate, out});
  expect_near(out, {1, 2, 0, 1.4621172f, 0.5378828f, 1, 1, 1});
}

TURBO_ON_EVERY_BACKEND(KnownAnswers);

}  // namespace
}  // namespace turbo::test
