#include <gtest/gtest.h>

#include <cmath>

#include "support/throws.h"
#include "turbo/check/rig.h"
#include "turbo/check/step.h"

namespace turbo::test {
namespace {

using namespace check;

class Validation : public testing::Test {
 protected:
  Tensor floats(int64_t rows, int64_t columns) {
    return rig.floats("floats", DType::f32, rows, std::vector<float>(rows * columns));
  }

  // `op` runs as it is, and is refused after `spoil`.
  template <class Arguments, class Spoil>
  void expect_refusal(Arguments op, const Spoil& spoil, const std::string& message) {
    rig.run(op);
    spoil(op);
    EXPECT_TRUE(throws([&] { rig.run(op); }, message)) << message;
  }

  std::unique_ptr<Backend> backend = open_reference({4, 2, 64, 4, 16, 16, 32, 128});
  Rig rig{*backend};
};

TEST_F(Validation, ATensorMustHaveItsTypeShapeStrideAndAlignment) {
  const RmsNorm norm{floats(2, 8), {}, floats(1, 8), 1e-6f, floats(2, 8)};
  const auto expect_out = [&](const Tensor& out, const std::string& message) {
    expect_refusal(norm, [&](RmsNorm& op) { op.out = out; }, "RmsNorm: out: expected " + message);
  };
  expect_out({}, "[2, 8] float32, found nothing");
  expect_out(floats(3, 8), "[2, 8] float32, found [3, 8] float32");
  expect_out(floats(2, 8).view(DType::f16, 2, 8), "[2, 8] float32, found [2, 8] float16");
  expect_out(floats(2, 16).slice_columns(0, 8), "a stride of 8, found 16");
  expect_out(floats(1, 20).slice_columns(1, 16).view(DType::f32, 2, 8), "a start on 16 bytes, found one 4 past that");
}

TEST_F(Validation, AnOpMustStayWithinWhatWasPrepared) {
  expect_refusal(
      RmsNorm{floats(4, 8), {}, floats(1, 8), 1e-6f, floats(4, 8)}, [&](RmsNorm& op) { op.x = op.out = floats(5, 8); },
      "RmsNorm: expected 1 to 4 rows, found 5");
  const Matrix wide = backend->create_matrix("wide", {1, 40, {}});
  EXPECT_TRUE(throws([&] { rig.run(Linear{floats(1, 40), &wide, Epilogue::store, floats(1, 1)}); },
                     "Linear: expected 1 to 32 columns, found 40"));
  const Matrix tall = backend->create_matrix("tall", {8, 32, {DType::f16, 4, 32}});
  EXPECT_TRUE(throws([&] { rig.run(Linear{floats(1, 32), &tall, Epilogue::store, floats(1, 8)}); },
                     "Linear: expected 1 to 128 quantised weights, found 256"));
}

TEST_F(Validation, LinearChecksItsEpilogue) {
  const Matrix matrix = backend->create_matrix("matrix", {3, 8, {}});
  const Linear linear{floats(2, 8), &matrix, Epilogue::store, floats(2, 3)};
  expect_refusal(linear, [](Linear& op) { op.epilogue = Epilogue::add; }, "out: expected rows that start on 16 bytes");
  expect_refusal(linear, [](Linear& op) { op.epilogue = Epilogue::swiglu; }, "an even number of rows");
  expect_refusal(linear, [](Linear& op) { op.input_scale = 3; }, "a power of two for input_scale, found 3");
  expect_refusal(linear, [](Linear& op) { op.matrix = nullptr; }, "Linear: matrix: expected a matrix, found nothing");
}

TEST_F(Validation, AttentionChecksItsBatchAndCache) {
  const Batch batch = make_batch(rig, {{0, 0, 1, 0, 0}, {1, 1, 3, 0, 1}}, {0, 1}, {0, 0, 0, 0});
  const KvCache cache{rig.blank("cache", DType::f16, 2, kv_page_elements(2, 8)), 2, 8, 8};
  const RopeAndCache rope{floats(4, 64), 4, {}, {}, 0, floats(1, 4), 1, batch, cache, floats(4, 32)};
  const Attention attention{rope, 1, 0, {}, floats(4, 32)};
  expect_refusal(attention, [](Attention& op) { op.gate = op.qkv; }, "gate: expected");
  expect_refusal(attention, [](Attention& op) { op.batch.rope_shifts = op.batch.positions; }, "rope_shifts: expected");
  expect_refusal(attention, [](Attention& op) { op.batch.longest = 2; }, "of 1 to 2 tokens cannot make 4 tokens");
  expect_refusal(attention, [](Attention& op) { op.batch.decoding = 3; }, "0 to 2 decoding sequences, found 3");
  expect_refusal(attention, [](Attention& op) { op.heads = 3; }, "KV heads that divides 3, found 2");
  expect_refusal(attention, [](Attention& op) { op.cache.stored_dim = 16; }, "a stored_dim of 8, found 16");
  expect_refusal(attention, [](Attention& op) { op.cache.bits = 2; }, "a cache of 16, 8 or 4 bits, found 2");
  expect_refusal(attention, [](Attention& op) { op.cache.bits = 8; }, "a stored_dim of 32, found 8");
  expect_refusal(attention, [](Attention& op) { op.scale = NAN; }, "a positive scale, found nan");
}

TEST_F(Validation, AnOpsBuffersMustBeLive) {
  Tensor freed = *backend->allocator().allocate("gone", DType::f32, 1, 8, backend->stream());
  EXPECT_TRUE(throws([&] { rig.run(RmsNorm{floats(1, 8), {}, freed, 1e-6f, floats(1, 8)}); },
                     "RmsNorm: weight uses buffer 'gone', which was freed"));
}

TEST_F(Validation, AMatrixOfAnUnsupportedShapeIsAModelError) {
  const auto refused = [&](const MatrixShape& shape, const std::string& message) {
    return throws<ModelError>([&] { backend->create_matrix("down_proj", shape); }, "down_proj: " + message);
  };
  EXPECT_TRUE(refused({0, 8, {}}, "expected at least one row"));
  EXPECT_TRUE(refused({1, 12, {}}, "expected a number of columns that is a positive multiple of 8, found 12"));
  EXPECT_TRUE(refused({1, 8, {DType::i32}}, "expected a float type, found int32"));
  EXPECT_TRUE(refused({1, 64, {DType::f16, 3, 32}}, "expected 4 or 8 bits, found 3"));
  EXPECT_TRUE(refused({1, 64, {DType::f16, 4, 16}}, "expected groups of 32, 64 or 128, found 16"));
  EXPECT_TRUE(refused({1, 96, {DType::f16, 4, 64}}, "groups of 64 do not divide 96 columns"));
}

TEST_F(Validation, RowsMustFitTheirMatrix) {
  const MatrixFormat format{DType::f16, 4, 32, true};
  Matrix matrix = backend->create_matrix("matrix", {4, 32, format});
  const std::vector<uint16_t> zeros(16);
  const auto host = [&](DType dtype, int columns) { return Tensor::host(zeros.data(), dtype, 2, columns); };
  const HostMatrix good{{2, 32, format}, host(DType::u8, 16), host(DType::f16, 1), host(DType::u8, 1), {}};
  const auto refused = [&](const HostMatrix& part, int first_row, const std::string& message) {
    return throws<ModelError>([&] { backend->write_rows(matrix, part, first_row, 2); }, message);
  };
  backend->write_rows(matrix, good, 1, 2);
  EXPECT_TRUE(refused(good, 2, "2 rows from row 2 in steps of 2 do not fit in 4"));
  HostMatrix part = good;
  part.zeros = {};
  EXPECT_TRUE(refused(part, 0, "zeros: expected [2, 1] uint8, found nothing"));
  part.shape.format.zeros = false;
  EXPECT_TRUE(refused(part, 0, "found 32 columns of 4 bits in groups of 32, with float16 scales and no zeros"));
  part = good;
  part.scales.dtype = DType::bf16;
  EXPECT_TRUE(refused(part, 0, "scales: expected [2, 1] float16, found [2, 1] bfloat16"));
}

}  // namespace
}  // namespace turbo::test
