// What a cache of 8 or 4 bits makes of unusual keys and values, on every back end.
#include <algorithm>
#include <cmath>

#include "ops/suite.h"
#include "turbo/check/compare.h"
#include "turbo/check/step.h"

namespace turbo::test {
namespace {

using Floats = std::vector<float>;

constexpr int kDim = 64, kTokens = 3;
enum Part { kQuery, kKey, kValue };

class QuantizedCache : public BackendTest {
 protected:
  // [kTokens][query, key, value][kDim]. Every key is the same, and so is every value.
  static Floats tokens_with(float value) {
    Floats qkv;
    for (int token = 0; token < kTokens; ++token) {
      for (const float number : {0.25f, 1.f, value}) qkv.insert(qkv.end(), kDim, number);
    }
    return qkv;
  }

  // Writes the tokens from position `start` on to a page of poison. Returns the last one's attention twice over: as
  // part of a prompt, and decoding.
  Floats attend(int bits, const Floats& qkv, int start = 0) {
    OpLimits limits;
    limits.tokens = limits.context = kPageTokens;
    limits.sequences = limits.heads = 1;
    limits.head_dim = kDim;
    const std::unique_ptr<Backend> backend = open_prepared(GetParam(), limits);
    Rig rig(*backend);
    const KvCache cache{rig.blank("cache", DType::f16, 1, kv_page_elements(1, kDim, bits)), 1, kDim, kDim, bits};
    const Tensor inputs = rig.floats("qkv", rig.act(), kTokens, qkv);
    const Tensor frequencies = rig.floats("frequencies", DType::f32, 1, {0});
    Floats results;
    for (const int count : {kTokens, 1}) {
      const int first = kTokens - count;
      const Batch batch = make_batch(rig, {{0, 0, count, start + first, 0}}, {0}, std::vector<int32_t>(count));
      const Tensor queries = rig.blank("queries", rig.act(), count, kDim),
                   out = rig.blank("out", rig.act(), count, kDim);
      rig.run(BeginStep{batch, rig.records("slots", std::vector<SlotState>(1))});
      const RopeAndCache rope{inputs.slice_rows(first, count), 1, {}, {}, 0, frequencies, 1, batch, cache, queries};
      rig.run(Attention{rope, 0.125f, 0, {}, out});
      const Floats last = rig.read_floats(out.slice_rows(count - 1, 1));
      results.insert(results.end(), last.begin(), last.end());
    }
    return results;
  }

  static bool all_nan(const Floats& values) {
    return std::all_of(values.begin(), values.end(), [](float value) { return std::isnan(value); });
  }
};

// A constant head rotates to a single number, which its group's scale then holds.
TEST_P(QuantizedCache, ZeroTinyAndHugeValuesKeepThePrecisionOfFp16) {
  for (const int bits : {8, 4}) {
    for (const float value : {0.f, 0x1.8p-14f, -1.5f, 4000.f}) {
      // The scale, its product with the code, the output and its rotation are each rounded.
      compare(concat(bits, " bits, ", value), attend(bits, tokens_with(value)), Floats(2 * kDim, value), kDim,
              [&](int64_t, int64_t) { return 4 * kUnitF16 * std::abs(value); });
    }
  }
}

TEST_P(QuantizedCache, ANumberThatFp16CannotHoldIsNeverMadeFinite) {
  for (const int bits : {8, 4}) {
    for (const Part part : {kKey, kValue}) {
      for (const float number : {NAN, INFINITY, -INFINITY, 1e5f}) {
        Floats qkv = tokens_with(1);
        qkv[part * kDim + 37] = number;
        EXPECT_TRUE(all_nan(attend(bits, qkv))) << bits << " bits, part " << part << ", " << number;
      }
      Floats qkv = tokens_with(1);
      std::fill_n(&qkv[part * kDim], kDim, -1e4f);  // rotated, one number of 80,000
      EXPECT_TRUE(all_nan(attend(bits, qkv))) << bits << " bits, part " << part;
    }
  }
}

TEST_P(QuantizedCache, ATokenThatWasNeverWrittenPoisonsThoseThatSeeIt) {
  for (const int bits : {8, 4}) EXPECT_TRUE(all_nan(attend(bits, tokens_with(1), 1))) << bits << " bits";
}

TURBO_ON_EVERY_BACKEND(QuantizedCache);

}  // namespace
}  // namespace turbo::test
