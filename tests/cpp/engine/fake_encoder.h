// The fake device's vision encoder, whose embeddings go wrong if the scheduler misuses a piece or a row.
#pragma once

#include <utility>
#include <vector>

#include "turbo/engine/plan/plan.h"
#include "turbo/engine/step.h"

namespace turbo::test {

// Each pixel is a token. The table of embeddings has room for just the largest tile.
void add_fake_encoder(Plan& plan, int tile_tokens, int page_tokens);
// Tiles of one size and one `flavour` are the same picture.
Tile fake_tile(int position, int height, int width, int flavour = 0);

class FakeEncoder {
 public:
  explicit FakeEncoder(const Plan& plan) : plan_(plan), table_(plan.images ? plan.images->stored_tokens : 0) {}

  void run(const Encoding& encoding);
  // A hash of what images add to one of a sequence's tokens: an embedding, and the shifts of RoPE. 0 for neither.
  uint64_t input(const StepSequence& sequence, int token) const;

 private:
  Plan plan_;
  std::vector<uint64_t> table_;
  std::vector<uint64_t> embeddings_;  // of the work under way
  int64_t done_ = 0;
};

// The same hashes for a request's positions in turn, worked out with no table and no steps.
class SoloImages {
 public:
  explicit SoloImages(std::vector<Tile> tiles) : tiles_(std::move(tiles)) {}

  // And whether the token is a placeholder.
  std::pair<uint64_t, bool> next();

 private:
  std::vector<Tile> tiles_;
  int position_ = 0;
  int rope_position_ = 0;  // of the next text, or of the tile that is being read
};

}  // namespace turbo::test
