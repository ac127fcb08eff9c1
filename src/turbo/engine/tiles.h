// The images of a prompt. Each comes as one or more tiles, and the encoder sees each tile by itself.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "turbo/cache/tile_span.h"
#include "turbo/engine/plan/image_plan.h"
#include "turbo/ops/rope.h"

namespace turbo {

struct Pixels {
  TileKey key;
  std::vector<uint8_t> values;  // [height, width, kColours]
};

// As a request gives it.
struct Tile {
  std::shared_ptr<const Pixels> pixels;
  int64_t position = 0;  // of the first of its placeholders in the prompt
  int64_t image = 0;     // the index of its picture, for messages
};

using RopeShift = std::array<int32_t, kRopeAxes>;  // a row of Batch::rope_shifts

// Tiles that have passed the door, in the order of the prompt.
class PromptTiles {
 public:
  PromptTiles() = default;
  // Throws a RequestError that names the image.
  PromptTiles(const std::vector<Tile>& tiles, int prompt_length, const std::optional<ImagePlan>& plan);

  const std::vector<TileSpan>& spans() const { return spans_; }
  const std::shared_ptr<const Pixels>& pixels(size_t index) const { return details_[index].pixels; }
  // Of the last tile; 0 if there is none.
  int end() const { return spans_.empty() ? 0 : spans_.back().end(); }
  // The index of the first tile that has a token at `position` or later.
  size_t first_from(int position) const;

  // As StepSequence::rope_shifts, for `count` tokens from `start` on.
  std::vector<RopeShift> rope_shifts(int start, int count) const;
  // `tokens` begin with the prompt. Its placeholders become kPadding.
  std::vector<int32_t> without_placeholders(std::vector<int32_t> tokens) const;
  // Changes the keys, so that they equal those of no other owner.
  void make_private(uint64_t owner);

 private:
  struct Detail {
    std::shared_ptr<const Pixels> pixels;
    int columns;      // of its tokens
    int shift_after;  // of the text that follows it
  };

  std::vector<TileSpan> spans_;
  std::vector<Detail> details_;
  bool multimodal_rope_ = false;
};

}  // namespace turbo
