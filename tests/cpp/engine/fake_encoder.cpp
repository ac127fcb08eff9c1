#include "engine/fake_encoder.h"

#include <algorithm>

#include "turbo/core/error.h"

namespace turbo::test {
namespace {

constexpr uint64_t kUnfinished = 0;

uint64_t embedding_of(const Pixels& pixels, int token) {
  return mix_bits(mix_bits(pixels.values.front() + 256 * pixels.values.size()) + token) | 1;
}

uint64_t hash_of(uint64_t embedding, const RopeShift& shift) {
  return embedding + shift[0] * mix_bits(1) + shift[1] * mix_bits(2) + shift[2] * mix_bits(3);
}

}  // namespace

void add_fake_encoder(Plan& plan, int tile_tokens, int page_tokens) {
  VisionSpec encoder;
  encoder.patch = encoder.hidden = encoder.width = 1;
  encoder.layers.resize(1);
  plan.images = ImagePlan{encoder, tile_tokens, tile_tokens, round_up(tile_tokens, page_tokens), 1, true};
  plan.limits.tokens = plan.step_tokens;
}

Tile fake_tile(int position, int height, int width, int flavour) {
  const auto value = static_cast<uint8_t>(flavour);
  Pixels pixels{{{}, height, width}, std::vector<uint8_t>(height * width * kColours, value)};
  pixels.key.digest.back() = value;
  return {std::make_shared<Pixels>(std::move(pixels)), position};
}

void FakeEncoder::run(const Encoding& encoding) {
  if (encoding.pieces.first == 0) {
    embeddings_.clear();
    for (const auto& pixels : encoding.pixels) {
      for (int token = 0; token < encoding.shape.height * encoding.shape.width; ++token) {
        embeddings_.push_back(embedding_of(*pixels, token));
      }
    }
    done_ = 0;
  }
  require(encoding.pieces.first == done_, "a piece of the encoder's work was skipped or repeated");
  done_ += encoding.pieces.count;
  const bool finished = done_ == VisionWork(plan_.images->encoder, encoding.shape, plan_.limits.tokens).pieces();
  for (const auto [token, row, count] : encoding.rows) {
    for (int i = 0; i < count; ++i) table_.at(row + i) = finished ? embeddings_.at(token + i) : kUnfinished;
  }
}

uint64_t FakeEncoder::input(const StepSequence& sequence, int token) const {
  uint64_t embedding = 0;
  for (const EmbeddingRun& run : sequence.embeddings) {
    if (token < run.token || token >= run.token + run.count) continue;
    embedding = table_.at(run.row + token - run.token);
    require(embedding != kUnfinished, "an embedding was read before it was made");
  }
  const std::vector<RopeShift>& shifts = sequence.rope_shifts;
  return hash_of(embedding, shifts.empty() ? RopeShift{} : shifts[std::min<size_t>(token, shifts.size() - 1)]);
}

std::pair<uint64_t, bool> SoloImages::next() {
  const int position = position_++, shift = rope_position_ - position;
  for (const Tile& tile : tiles_) {
    const int height = tile.pixels->key.height, width = tile.pixels->key.width;
    const int token = position - static_cast<int>(tile.position);
    if (token < 0 || token >= height * width) continue;
    if (token == height * width - 1) rope_position_ += std::max(height, width);
    return {hash_of(embedding_of(*tile.pixels, token), {shift, shift + token / width, shift + token % width}), true};
  }
  ++rope_position_;
  return {hash_of(0, {shift, shift, shift}), false};
}

}  // namespace turbo::test
