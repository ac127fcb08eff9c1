// What the caches know of an image.
#pragma once

#include <array>
#include <cstdint>
#include <tuple>

namespace turbo {

using Digest = std::array<uint8_t, 32>;  // SHA-256

// Names one input of the vision encoder. Equal keys are taken for equal pixels.
struct TileKey {
  Digest digest{};
  int height = 0;  // in pixels
  int width = 0;

  auto fields() const { return std::tie(digest, height, width); }
  bool operator==(const TileKey& other) const { return fields() == other.fields(); }
  bool operator<(const TileKey& other) const { return fields() < other.fields(); }
};

// The tokens of a prompt that stand for a tile.
struct TileSpan {
  TileKey key;
  int position = 0;
  int tokens = 0;

  int end() const { return position + tokens; }
  bool operator==(const TileSpan& other) const { return key == other.key && position == other.position; }
};

}  // namespace turbo
