#include "turbo/models/vision.h"

#include <gtest/gtest.h>

#include <cmath>
#include <deque>

#include "ops/suite.h"
#include "support/naive_encoder.h"
#include "support/throws.h"
#include "support/tiny_vision.h"
#include "turbo/check/compare.h"
#include "turbo/core/transfer.h"
#include "turbo/models/weight_loader.h"

namespace turbo::test {
namespace {

constexpr Tower kTowers[] = {Tower::intern, Tower::intern_large, Tower::siglip, Tower::qwen};
constexpr MatrixFormat kEightBits{DType::f16, 8, 32, true};

ModelSpec spec_with(Tower tower, const MatrixFormat& format = {}) {
  ModelSpec spec = tiny_spec();
  spec.vision = tiny_vision_spec(tower, format);
  return spec;
}

ImageShape shape_for(Tower tower) { return tower == Tower::qwen ? ImageShape{1, 18, 42} : ImageShape{3, 24, 24}; }

// The ranks of an encoder, which share one back end and take turns on it. Buffers are no larger than they ask for.
class Ranks {
 public:
  Ranks(BackendKind kind, TinyModel& model, int count, int piece_rows) : spec_(model.spec()), piece_rows_(piece_rows) {
    needs_.limits.tokens = piece_rows;
    needs_.limits.sequences = 1;
    WeightCounter counter(footprint_of(kind));
    Builder counting{spec_, {0, count}, footprint_of(kind), counter, needs_, {}};
    const VisionEncoder counted(counting);
    backend_ = open_prepared(kind, needs_.limits);
    rig_.emplace(*backend_);
    WeightLoader loader(*backend_, model);
    for (int rank = 0; rank < count; ++rank) {
      Needs needs;
      Builder builder{spec_, {rank, count}, backend_->footprint(), loader, needs, {}};
      const int64_t before = backend_->allocator().bytes_in_use();
      encoders_.emplace_back(builder);
      const int64_t bytes = backend_->allocator().bytes_in_use() - before;
      EXPECT_TRUE(rank == 0 ? bytes == counter.bytes() : bytes <= counter.bytes()) << "rank " << rank;
    }
  }

  // [tokens, hidden], as every rank delivers them. Between pieces, the decoder's activations are spoilt.
  std::vector<float> encode(const ImageShape& shape, const std::vector<uint8_t>& pixels) {
    const VisionWork work(*spec_.vision, shape, piece_rows_);
    std::deque<Rank> ranks;
    for (const VisionEncoder& encoder : encoders_) ranks.emplace_back(*this, encoder, work, pixels);
    for (int64_t piece = 0; piece < work.pieces(); ++piece) {
      for (Rank& rank : ranks) rank.record(piece);
      while (!ranks.front().script.empty()) {
        std::vector<Tensor> terms;
        for (Rank& rank : ranks) terms.push_back(rank.play());
        if (terms.front()) all_reduce(terms);
      }
    }
    rig_->finish();
    for (const Rank& rank : ranks) EXPECT_EQ(rank.embeddings, ranks.front().embeddings);
    return ranks.front().embeddings;
  }

  int reductions = 0;

 private:
  struct Rank {
    Rank(Ranks& of, const VisionEncoder& own, const VisionWork& on, const std::vector<uint8_t>& pixels)
        : all(of), encoder(own), work(on) {
      Backend& backend = *all.backend_;
      buffers = encoder.allocate(work.shape().tiles * work.grid().tile_rows(),
                                 [&](const std::string& name, DType dtype, int64_t rows, int64_t columns) {
                                   return backend.allocator().allocate(name, dtype, rows, columns, backend.stream());
                                 });
      all.rig_->write(buffers.pixels->slice_columns(0, pixels.size()), pixels);
      activations.residual = all.rig_->blank("residual", DType::f32, all.piece_rows_, all.spec_.hidden);
      activations.inner = all.rig_->blank("inner", all.rig_->act(), all.piece_rows_, all.needs_.inner_width);
      activations.gathered =
          all.rig_->blank("gathered", all.rig_->act(), all.piece_rows_, all.needs_.gathered_width + 8);
    }

    void record(int64_t piece) {
      Backend& backend = *all.backend_;
      for (const Tensor& shared : {activations.residual, activations.inner, activations.gathered}) {
        fill(backend.allocator(), shared, kPoison, backend.stream());
      }
      Pass pass;
      pass.run = [&](const Op& op) { script.push_back({[&backend, op] { backend.run(op, backend.stream()); }, {}}); };
      pass.all_reduce = [this](const Tensor& term) { script.push_back({[] {}, term}); };
      pass.activations = activations;
      encoder.run(pass, buffers, work, {piece, 1}, [this](Range tokens, const Tensor& rows) {
        const auto take = [this, tokens, rows] {
          EXPECT_EQ(tokens, (Range{static_cast<int64_t>(embeddings.size()) / rows.columns, rows.rows}));
          for (const float value : all.rig_->read_floats(rows)) embeddings.push_back(value);
        };
        script.push_back({take, {}});
      });
    }

    // Up to the next all_reduce, whose tensor it returns.
    Tensor play() {
      Tensor term;
      for (; !script.empty() && !term; script.pop_front()) {
        script.front().first();
        term = script.front().second;
      }
      return term;
    }

    Ranks& all;
    const VisionEncoder& encoder;
    const VisionWork& work;
    VisionBuffers buffers;
    Activations activations;
    std::deque<std::pair<std::function<void()>, Tensor>> script;
    std::vector<float> embeddings;
  };

  void all_reduce(const std::vector<Tensor>& terms) {
    ++reductions;
    std::vector<float> sums(terms.front().size());
    for (const Tensor& term : terms) {
      const std::vector<float> values = rig_->read_floats(term);
      for (size_t i = 0; i < sums.size(); ++i) sums[i] += values[i];
    }
    std::vector<uint8_t> bytes(terms.front().bytes());
    narrow(sums.data(), bytes.data(), rig_->act(), sums.size());
    for (const Tensor& term : terms) rig_->write(term, bytes);
  }

  const ModelSpec& spec_;
  int piece_rows_;
  Needs needs_;
  std::unique_ptr<Backend> backend_;
  std::optional<Rig> rig_;
  std::vector<VisionEncoder> encoders_;
};

class Encoder : public BackendTest {
 protected:
  // Embeddings are of about size 1, and are some 25 roundings from the pixels, whose errors add in squares. The worst
  // of thousands is then within 16 units of the coarsest rounding. Returns how many sums the ranks made.
  int expect_naive_answer(TinyModel& model, const ImageShape& shape, int count, int piece_rows) {
    const bool quantized = model.spec().vision->layers[0].q.format.quantized();
    const double unit = GetParam() == BackendKind::cuda ? 0x1p-11 : quantized ? 0x1p-15 : 0x1p-21;
    const std::vector<uint8_t> pixels = random_pixels(shape);
    Ranks ranks(GetParam(), model, count, piece_rows);
    const std::vector<float> found = ranks.encode(shape, pixels);
    std::vector<float> expected;
    for (const auto& token : naive_embeddings(model, shape, pixels.data())) {
      expected.insert(expected.end(), token.begin(), token.end());
    }
    EXPECT_NO_THROW(
        compare("embeddings", found, expected, model.spec().hidden, [=](int64_t, int64_t) { return 16 * unit; }));
    return ranks.reductions;
  }
};

TEST_P(Encoder, EachTowerMatchesANaiveOneInWholeTilesAndInParts) {
  for (const Tower tower : kTowers) {
    SCOPED_TRACE(static_cast<int>(tower));
    TinyModel model(spec_with(tower));
    for (const int piece_rows : {140, 30}) EXPECT_EQ(expect_naive_answer(model, shape_for(tower), 1, piece_rows), 0);
  }
}

TEST_P(Encoder, RanksShareTheHeadsThatDivideAndReplicateTheOthers) {
  for (const Tower tower : kTowers) {
    SCOPED_TRACE(static_cast<int>(tower));
    TinyModel model(spec_with(tower));
    // One sum for each sublayer that is cut, in two layers.
    EXPECT_EQ(expect_naive_answer(model, shape_for(tower), 2, 200), tower == Tower::intern_large ? 2 : 4);
  }
  TinyModel normed(spec_with(Tower::intern_large));
  EXPECT_EQ(expect_naive_answer(normed, {1, 24, 24}, 3, 200), 2);
}

TEST_P(Encoder, QuantisedMatricesAreCutOnlyBetweenGroups) {
  ModelSpec spec = spec_with(Tower::intern, kEightBits);
  TinyModel grouped(spec);
  EXPECT_EQ(expect_naive_answer(grouped, {1, 24, 24}, 2, 200), 4);
  spec.vision->heads = 4;
  TinyModel too_few_groups(spec);
  EXPECT_EQ(expect_naive_answer(too_few_groups, {1, 24, 24}, 4, 200), 0);
  spec.vision->layers[0].o.column_order = "o.column_order";
  spec.vision->layers[1].down.column_order = "down.column_order";
  TinyModel reordered(spec);
  EXPECT_EQ(expect_naive_answer(reordered, {1, 24, 24}, 2, 200), 0);
}

TEST_P(Encoder, APictureMayBeOneTokenOrOneLineOfThem) {
  TinyModel model(spec_with(Tower::qwen));
  for (const ImageShape& shape : {ImageShape{1, 6, 6}, {1, 6, 60}, {2, 30, 6}})
    expect_naive_answer(model, shape, 1, 64);
}

TEST_P(Encoder, OutliersBeyondFp16AreCarried) {
  TinyModel model(spec_with(Tower::intern));
  const VisionSpec& spec = *model.spec().vision;
  model.put("vision.layers.0.feed_forward.up.bias", DType::f32, 1, spec.width).as<float>()[5] = 1e6f;
  model.put("vision.layers.1.attention.o.bias", DType::f32, 1, spec.hidden).as<float>()[9] = -3e5f;
  for (const int count : {1, 2}) expect_naive_answer(model, {1, 24, 24}, count, 200);
}

TURBO_ON_EVERY_BACKEND(Encoder);

TEST(CpuEncoder, ATilesEmbeddingsAreBitIdenticalHoweverTheWorkIsCut) {
  for (const Tower tower : kTowers) {
    TinyModel model(spec_with(tower, tower == Tower::siglip ? MatrixFormat{DType::f16, 4, 32} : MatrixFormat{}));
    const ImageShape shape = shape_for(tower), first{1, shape.height, shape.width};
    const std::vector<float> together = Ranks(BackendKind::cpu, model, 1, 500).encode(shape, random_pixels(shape));
    for (const int piece_rows : {3, 37, 65}) {
      const std::vector<float> alone =
          Ranks(BackendKind::cpu, model, 1, piece_rows).encode(first, random_pixels(first));
      ASSERT_EQ(alone.size() * shape.tiles, together.size());
      EXPECT_TRUE(std::equal(alone.begin(), alone.end(), together.begin())) << piece_rows;
    }
  }
}

TEST(VisionWork, ABudgetBuysWhatItCoversAndAlwaysOnePiece) {
  const VisionWork work(tiny_vision_spec(Tower::qwen), {1, 60, 90}, 64);
  EXPECT_EQ(work.pieces(), 6 * 10);
  const int64_t three = work.cost(9) + work.cost(10) + work.cost(11);
  EXPECT_EQ(work.affordable(9, three), (Range{9, 3}));
  EXPECT_EQ(work.affordable(9, three - 1), (Range{9, 2}));
  EXPECT_EQ(work.affordable(9, 0), (Range{9, 1}));
  EXPECT_EQ(work.affordable(9, INT64_MAX), (Range{9, 51}));
  EXPECT_EQ(work.affordable(60, INT64_MAX), (Range{60, 0}));
}

TEST(ImageShape, OneThatTheEncoderCannotTakeIsRefused) {
  const auto refused = [](Tower tower, ImageShape shape, const char* message) {
    return throws<RequestError>([&] { validate(tiny_vision_spec(tower), shape); }, message);
  };
  EXPECT_NO_THROW(validate(tiny_vision_spec(Tower::qwen), {1, 6, 600}));
  EXPECT_TRUE(refused(Tower::intern, {0, 24, 24}, "at least one tile"));
  EXPECT_TRUE(refused(Tower::intern, {1, 24, 48}, "expected tiles of 24x24 pixels, found 48x24"));
  EXPECT_TRUE(refused(Tower::qwen, {1, 6, 9}, "multiples of 6 pixels, found 9x6"));
  EXPECT_TRUE(refused(Tower::qwen, {1, 0, -6}, "multiples of 6 pixels"));
  EXPECT_TRUE(refused(Tower::qwen, {1, 6 << 28, 6 << 28}, "at most 1048576 patches"));
}

TEST(VisionSpec, AFaultIsRefusedByTheNameOfItsField) {
  const std::pair<const char*, void (*)(VisionSpec&)> faults[] = {
      {"vision.patch:", [](VisionSpec& spec) { spec.patch = 0; }},
      {"vision.merge:", [](VisionSpec& spec) { spec.merge = 0; }},
      {"vision.tile:", [](VisionSpec& spec) { spec.tile = 27; }},
      {"vision.mean:", [](VisionSpec& spec) { spec.mean[2] = NAN; }},
      {"vision.deviation:", [](VisionSpec& spec) { spec.deviation[1] = 0; }},
      {"vision.position_side:", [](VisionSpec& spec) { spec.position_side = 1 << 16; }},
      {"vision.heads:", [](VisionSpec& spec) { spec.heads = 5; }},
      {"vision.hidden / vision.heads:", [](VisionSpec& spec) { spec.heads = 1; }},
      {"vision.width:", [](VisionSpec& spec) { spec.width = 100; }},
      {"vision.rope_frequencies:", [](VisionSpec& spec) { spec.rope_frequencies.pop_back(); }},
      {"vision.rope_frequencies:", [](VisionSpec& spec) { spec.class_token = true; }},
      {"vision.layers:", [](VisionSpec& spec) { spec.layers.clear(); }},
      {"vision.layers.1.feed_forward.down:", [](VisionSpec& spec) { spec.layers[1].down.format = kEightBits; }},
      {"vision.projector.width:", [](VisionSpec& spec) { spec.projector.width = -8; }},
  };
  for (const auto& [field, damage] : faults) {
    ModelSpec spec = spec_with(Tower::qwen);
    EXPECT_NO_THROW(validate(spec));
    damage(*spec.vision);
    EXPECT_TRUE(throws<ModelError>([&] { validate(spec); }, field));
  }
}

}  // namespace
}  // namespace turbo::test
