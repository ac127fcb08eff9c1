#include "turbo/models/decoder.h"

#include <gtest/gtest.h>

#include <deque>

#include "support/tiny_model.h"
#include "turbo/core/error.h"
#include "turbo/core/transfer.h"
#include "turbo/models/attention.h"
#include "turbo/models/feed_forward.h"
#include "turbo/models/weight_loader.h"
#include "turbo/ops/reference/backend.h"

namespace turbo {
namespace {

using test::TinyModel;
using test::TinyOptions;

constexpr int kTokens = 5;
constexpr MatrixFormat kFourBits{DType::f16, 4, 32, true};

// A reference back end, with the buffers for one sequence of kTokens tokens.
class DecoderTest : public testing::Test {
 protected:
  DecoderTest() {
    backend->prepare({kTokens, 1, kPageTokens, 8, 32, 128, 512, 1 << 20, 1});
    const Batch batch{upload<int32_t>({0, 0, kTokens, 0, 0, 0, 0}, DType::i32, 1),
                      upload<int32_t>({0}, DType::i32, 1),
                      upload<int32_t>({7, 3, 9, 1, 4}, DType::i32, kTokens),
                      upload<int32_t>({0, 1, 2, 3, 4}, DType::i32, kTokens),
                      upload<int32_t>({0, 1, 2, 3, 4}, DType::i32, kTokens),
                      0,
                      kTokens};
    const auto floats = [&](int width) { return upload(std::vector<float>(kTokens * width), DType::f32, kTokens); };
    pass = {[&](const Op& op) { backend->run(op, backend->stream()); },
            [](const Tensor&) {},  // each rank adds its own term to the one residual
            batch,
            upload(std::vector<uint16_t>(1 << 15), DType::f16, 1),
            {floats(64), floats(64), floats(512), floats(256), floats(256)}};
  }

  template <class Value>
  Tensor upload(const std::vector<Value>& values, DType dtype, int64_t rows) {
    const Tensor host = Tensor::host(values.data(), dtype, rows, values.size() / rows);
    buffers.push_back(backend->allocator().allocate("input", dtype, rows, host.columns, backend->stream()));
    copy(backend->allocator(), *buffers.back(), host, backend->stream());
    return *buffers.back();
  }

  Decoder load(const ModelSpec& spec, WeightSource& source, Shard shard = {}) {
    WeightLoader loader(*backend, source);
    return {spec, shard, backend->footprint(), loader};
  }

  std::string complaint(TinyModel& model, Shard shard = {}) {
    try {
      load(model.spec(), model, shard);
    } catch (const ModelError& error) {
      return error.what();
    }
    return "";
  }

  int products_in_a_pass(TinyModel model) {
    int products = 0;
    Pass counting = pass;
    counting.run = [&](const Op& op) { products += std::holds_alternative<Linear>(op); };
    load(model.spec(), model).forward(counting);
    return products;
  }

  // What the first layer's two sublayers add to the residual, each for the same input, summed over the ranks.
  std::vector<float> sum_over_ranks(TinyModel& model, int ranks) {
    const ModelSpec& spec = model.spec();
    std::vector<float> values(kTokens * spec.hidden);
    const Tensor sum = upload(values, DType::f32, kTokens);
    std::mt19937 random(3);
    for (float& value : values) value = std::normal_distribution<float>()(random);
    const Tensor x = upload(values, DType::f32, kTokens);
    for (int rank = 0; rank < ranks; ++rank) {
      WeightLoader loader(*backend, model);
      Needs needs;
      Builder builder{spec,   {rank, ranks}, backend->footprint(),
                      loader, needs,         upload(spec.rope.frequencies, DType::f32, 1)};
      build_attention(builder, "layers.0.attention", test::attention_of(spec.layers[0]))->add_to(sum, x, pass);
      build_feed_forward(builder, "layers.0.feed_forward", spec.layers[0].feed_forward)->add_to(sum, x, pass);
    }
    return {sum.as<float>(), sum.as<float>() + sum.size()};
  }

  std::unique_ptr<Backend> backend = make_reference_backend(Checks::on);
  std::deque<Buffer> buffers;
  Pass pass;
};

TEST_F(DecoderTest, ProjectionsOfOneInputFuseOnlyWhenStoredAlike) {
  TinyOptions options;
  options.layers = 1;
  options.column_orders = true;
  ModelSpec spec = tiny_spec(options);
  EXPECT_EQ(products_in_a_pass(TinyModel(spec)), 4);
  test::attention_of(spec.layers[0]).v.format = kFourBits;
  EXPECT_EQ(products_in_a_pass(TinyModel(spec)), 5);
  test::attention_of(spec.layers[0]).k.column_order = "another";
  EXPECT_EQ(products_in_a_pass(TinyModel(spec)), 6);
  spec.layers[0].feed_forward.up.column_order = "";
  EXPECT_EQ(products_in_a_pass(TinyModel(spec)), 7);
}

TEST_F(DecoderTest, TheTermsOfAllRanksAddUpToTheWholeLayer) {
  TinyOptions options;
  options.heads = 8;
  options.head_dim = 24;
  options.width = 5 * 64;  // neither falls into whole groups for each rank
  options.bias = options.qk_norm = true;
  for (const auto& [format, column_orders] : {std::pair{MatrixFormat{}, false},
                                              {MatrixFormat{}, true},
                                              {kFourBits, false},
                                              {kFourBits, true},
                                              {{DType::f16, 4, 64, false}, false},
                                              {{DType::f32, 8, 64, true}, true}}) {
    options.format = format;
    options.column_orders = column_orders;
    TinyModel model(tiny_spec(options));
    const std::vector<float> whole = sum_over_ranks(model, 1);
    for (const int ranks : {2, 4, 8}) {  // from 4 on, the KV heads are replicated
      const std::vector<float> sum = sum_over_ranks(model, ranks);
      // Each of the 2 * ranks terms, and each sum of them, is below 8 and is rounded to fp32 once.
      for (size_t index = 0; index < sum.size(); ++index) ASSERT_NEAR(sum[index], whole[index], 4 * ranks * 0x1p-21);
    }
  }
}

TEST_F(DecoderTest, ATpThatCannotWorkIsRefusedWithThoseThatCan) {
  TinyOptions options;
  options.heads = 8;
  TinyModel dense(tiny_spec(options));
  EXPECT_NE(complaint(dense, {0, 3}).find("3 ranks; the sizes that work are 1, 2, 4, 8"), std::string::npos);
  options.format = {DType::f16, 4, 64, false};
  options.width = 64;
  TinyModel grouped(tiny_spec(options));
  EXPECT_NE(complaint(grouped, {0, 4}).find("4 ranks; the sizes that work are 1, 2"), std::string::npos);
}

TEST_F(DecoderTest, CountedWeightsEqualLoadedOnesOnEveryRank) {
  TinyOptions options;
  options.format = kFourBits;
  options.column_orders = options.qk_norm = options.tied = true;
  TinyModel model(tiny_spec(options));
  for (const Shard shard : {Shard{0, 1}, Shard{0, 2}, Shard{1, 2}}) {
    WeightCounter counter(backend->footprint());
    const Decoder counted(model.spec(), shard, backend->footprint(), counter);
    const int64_t before = backend->allocator().bytes_in_use();
    const Decoder loaded = load(model.spec(), model, shard);
    EXPECT_EQ(backend->allocator().bytes_in_use() - before, counter.bytes());
  }
}

TEST_F(DecoderTest, ATensorThatIsNotWhatTheSpecSaysIsRefusedByName) {
  TinyOptions options;
  options.format = kFourBits;
  options.bias = options.column_orders = true;
  const auto with = [&](const char* name, DType dtype, int64_t rows, int64_t columns) {
    TinyModel model(tiny_spec(options));
    model.put(name, dtype, rows, columns);
    return complaint(model);
  };
  EXPECT_EQ(with("layers.1.feed_forward.down.weight", DType::u8, 64, 32),
            "layers.1.feed_forward.down.weight: expected [64, 64] uint8, found [64, 32] uint8");
  EXPECT_EQ(with("layers.0.attention.k.scales", DType::f32, 32, 2),
            "layers.0.attention.k.scales: expected [32, 2] float16, found [32, 2] float32");
  EXPECT_EQ(with("layers.0.attention.v.bias", DType::f16, 1, 64),
            "layers.0.attention.v.bias: expected [1, 32] of a float type, found [1, 64] float16");
  EXPECT_EQ(with("norm.weight", DType::i32, 1, 64),
            "norm.weight: expected [1, 64] of a float type, found [1, 64] int32");
  EXPECT_EQ(with("layers.0.attention.o.column_order", DType::i32, 1, 64),
            "layers.0.attention.o.column_order: expected each input once, found 0 twice");

  TinyModel model(tiny_spec(options));
  model.read("layers.1.attention.q.column_order").tensor.as<int32_t>()[5] = 64;
  EXPECT_EQ(complaint(model), "layers.1.attention.q.column_order: expected inputs 0 to 63, found 64");
}

TEST_F(DecoderTest, LoadingHoldsOneStoredMatrixAtATime) {
  struct Watched : TinyModel {
    using TinyModel::TinyModel;
    HostTensor read(const std::string& name) override {
      most = std::max(most, lease.use_count());  // the lease's own count stands for this tensor
      return {TinyModel::read(name).tensor, lease};
    }
    std::shared_ptr<void> lease = std::make_shared<int>();
    long most = 0;
  };
  TinyOptions options;
  options.format = kFourBits;
  Watched model(tiny_spec(options));
  load(model.spec(), model);
  EXPECT_EQ(model.most, 3);  // weight, scales and zeros
  EXPECT_EQ(model.lease.use_count(), 1);
}

}  // namespace
}  // namespace turbo
