#include "turbo/engine/tiles.h"

#include <algorithm>

#include "turbo/core/error.h"
#include "turbo/ops/batch.h"

namespace turbo {
namespace {

TileSpan checked_span(const Tile& tile, int earliest, int prompt_length, const ImagePlan& plan) {
  require<RequestError>(tile.pixels != nullptr, "a tile has no pixels");
  const TileKey& key = tile.pixels->key;
  const ImageShape shape{1, key.height, key.width};
  validate(plan.encoder, shape);
  const int64_t bytes = int64_t{key.height} * key.width * kColours;
  require<RequestError>(static_cast<int64_t>(tile.pixels->values.size()) == bytes, "expected ", bytes,
                        " bytes of pixels, found ", tile.pixels->values.size());
  const int64_t tokens = int64_t{key.height / plan.token_side()} * (key.width / plan.token_side());
  require<RequestError>(tokens <= plan.tile_tokens, key.width, " x ", key.height, " pixels are ", tokens,
                        " tokens, and max_image_tokens is ", plan.tile_tokens);
  require<RequestError>(tile.position >= earliest && tile.position <= prompt_length - tokens, "expected a tile's ",
                        tokens, " tokens within positions ", earliest, " to ", prompt_length - 1,
                        " of the prompt, found them from ", tile.position);
  return {key, static_cast<int>(tile.position), static_cast<int>(tokens)};
}

}  // namespace

PromptTiles::PromptTiles(const std::vector<Tile>& tiles, int prompt_length, const std::optional<ImagePlan>& plan) {
  if (tiles.empty()) return;
  require<RequestError>(plan.has_value(),
                        "this engine takes no images: its model has no vision encoder, or language_model_only is set");
  multimodal_rope_ = plan->multimodal_rope;
  int shift = 0;
  for (const Tile& tile : tiles) {
    try {
      spans_.push_back(checked_span(tile, end(), prompt_length, *plan));
    } catch (const RequestError& error) {
      fail<RequestError>("image ", static_cast<uint64_t>(tile.image) + 1, ": ", error.what());
    }
    const TileSpan& span = spans_.back();
    const int columns = span.key.width / plan->token_side();
    shift += std::max(columns, span.tokens / columns) - span.tokens;  // a tile takes as many positions as its long side
    details_.push_back({tile.pixels, columns, shift});
  }
}

size_t PromptTiles::first_from(int position) const {
  const auto passed = [position](const TileSpan& span) { return span.end() <= position; };
  return std::partition_point(spans_.begin(), spans_.end(), passed) - spans_.begin();
}

// The token in row r and column c of a tile that starts at RoPE's position p is at (p, p + r, p + c).
std::vector<RopeShift> PromptTiles::rope_shifts(int start, int count) const {
  std::vector<RopeShift> shifts;
  if (!multimodal_rope_) return shifts;
  for (int position = start; position < start + count; ++position) {
    const size_t index = first_from(position);
    const int text = index == 0 ? 0 : details_[index - 1].shift_after;
    if (index == spans_.size() || position < spans_[index].position) {
      shifts.push_back({text, text, text});
      if (index == spans_.size()) break;
    } else {
      const int token = position - spans_[index].position, columns = details_[index].columns;
      shifts.push_back({text - token, text - token + token / columns, text - token + token % columns});
    }
  }
  return shifts;
}

std::vector<int32_t> PromptTiles::without_placeholders(std::vector<int32_t> tokens) const {
  for (const TileSpan& span : spans_) std::fill_n(tokens.begin() + span.position, span.tokens, kPadding);
  return tokens;
}

void PromptTiles::make_private(uint64_t owner) {
  for (TileSpan& span : spans_) {
    for (size_t byte = 0; byte < sizeof owner; ++byte) span.key.digest[byte] ^= static_cast<uint8_t>(owner >> 8 * byte);
  }
}

}  // namespace turbo
