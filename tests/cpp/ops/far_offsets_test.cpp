// Ops at offsets beyond 2^32 elements. Only a few pages of each huge buffer are ever touched.
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "ops/suite.h"
#include "turbo/check/compare.h"
#include "turbo/check/matrix.h"
#include "turbo/check/step.h"

namespace turbo::test {
namespace {

constexpr int64_t kFar = int64_t{1} << 32;

class FarOffsets : public BackendTest {
 protected:
  // Freeing a buffer would otherwise fill it all with NaN.
  void TearDown() override {
    if (backend) backend->allocator().seal();
  }

  // Absent if the device has no room for it.
  Tensor huge(DType dtype, int64_t rows, int64_t columns) {
    try {
      buffer = backend->allocator().allocate("huge", dtype, rows, columns, backend->stream());
    } catch (const OutOfMemoryError&) {
      return {};
    }
    return *buffer;
  }

  std::unique_ptr<Backend> backend;
  Buffer buffer;
};

TEST_P(FarOffsets, AFarPageHoldsAndGivesWhatANearOneDoes) {
  constexpr int kHeads = 4, kKvHeads = 2, kDim = 64, kPrompt = 2 * kPageTokens - 1;
  backend = open_prepared(GetParam(), {kPrompt, 1, 2 * kPageTokens, kHeads, kDim});
  const int stored_dim = backend->footprint().stored_head_dim(kDim);
  const int64_t page_elements = kv_page_elements(kKvHeads, stored_dim);
  const int32_t far = kFar / page_elements + 2;  // which would wrap round to page 2
  const Tensor pool = huge(DType::f16, far + 2, page_elements);
  if (!pool) GTEST_SKIP() << "the device has no 8 GiB to spare";

  Rig rig(*backend);
  const KvCache cache{pool, kKvHeads, kDim, stored_dim};
  const auto prefill_and_decode = [&](int32_t page) {
    Random random("far pages");
    std::vector<std::vector<float>> results;
    for (const auto& [start, tokens] : {std::pair{0, kPrompt}, {kPrompt, 1}}) {
      const Batch batch = make_batch(rig, {{0, 0, tokens, start, 0}}, {page + 1, page}, std::vector<int32_t>(tokens));
      const Tensor qkv = rig.floats("qkv", rig.act(), tokens, random.values(tokens * (kHeads + 2 * kKvHeads) * kDim));
      const Tensor queries = rig.blank("queries", rig.act(), tokens, kHeads * stored_dim);
      const Tensor out = rig.blank("out", rig.act(), tokens, kHeads * kDim);
      rig.run(BeginStep{batch, rig.records("slots", std::vector<SlotState>(1))});
      const Tensor frequencies = rig.floats("frequencies", DType::f32, 1, {1, 0.1f});
      rig.run(Attention{{qkv, kHeads, {}, {}, 0, frequencies, 1, batch, cache, queries}, 0.125f, 0, {}, out});
      results.push_back(rig.read_floats(out));
    }
    results.push_back(rig.read_floats(pool.slice_rows(page, 2)));
    return results;
  };
  const auto near = prefill_and_decode(0);
  EXPECT_TRUE(prefill_and_decode(far) == near);
}

TEST_P(FarOffsets, BlocksAreCopiedToAndFromAFarOne) {
  constexpr int kColumns = 4096;
  constexpr int32_t kFarBlock = kFar / kColumns + 2;  // which would wrap round to block 2
  backend = open_prepared(GetParam(), {1, 1, 1});
  const Tensor pool = huge(DType::f16, kFarBlock + 1, kColumns);
  if (!pool) GTEST_SKIP() << "the device has no 8 GiB to spare";

  Rig rig(*backend);
  std::vector<uint16_t> blocks(3 * kColumns);
  std::iota(blocks.begin(), blocks.end(), 0);
  rig.write(pool.first_rows(3), blocks);
  rig.run(CopyBlocks{pool, rig.records("copies", std::vector<BlockCopy>{{0, kFarBlock}})});
  rig.run(CopyBlocks{pool, rig.records("copies", std::vector<BlockCopy>{{kFarBlock, 1}})});
  std::copy_n(blocks.begin(), kColumns, blocks.begin() + kColumns);
  EXPECT_TRUE(rig.read<uint16_t>(pool.first_rows(3)) == blocks);
}

TEST_P(FarOffsets, RowsOfAStridedOutputAreThoseOfAContiguousOne) {
  constexpr int kWidth = 128, kMostTokens = 257;  // enough for each kind of CUDA kernel
  Random random("far rows");
  const RandomMatrix weights({{kWidth, kWidth, {DType::f16, 4, 32, true}}}, random);
  backend = open_prepared(GetParam(), weights.limits(kMostTokens));
  const DType act = backend->footprint().activation;
  const Tensor memory = huge(act, 1, kFar + kMostTokens * kWidth);
  if (!memory) GTEST_SKIP() << "the device has no " << format_bytes(kFar * size_of(act)) << " to spare";

  Rig rig(*backend);
  const Matrix matrix = weights.load(*backend);
  for (const int tokens : {2, 33, GetParam() == BackendKind::cuda ? kMostTokens : 3}) {
    Tensor strided = memory.slice_columns(0, kWidth);
    strided.rows = tokens;
    strided.stride = kFar / (tokens - 1) + 8;
    const Tensor x = rig.floats("x", act, tokens, random.values(tokens * kWidth));
    const Tensor contiguous = rig.blank("contiguous", act, tokens, kWidth);
    const Tensor widened = rig.blank("widened", DType::f32, tokens, kWidth);
    rig.run(Linear{x, &matrix, Epilogue::store, contiguous});
    rig.run(Linear{x, &matrix, Epilogue::store, strided});
    rig.run(Scale{strided, 1, false, widened});
    EXPECT_TRUE(rig.read_floats(widened) == rig.read_floats(contiguous)) << tokens << " tokens";
    EXPECT_EQ(rig.read_floats(strided.slice_rows(tokens - 1, 1)),
              rig.read_floats(contiguous.slice_rows(tokens - 1, 1)));
  }
}

TURBO_ON_EVERY_BACKEND(FarOffsets);

}  // namespace
}  // namespace turbo::test
