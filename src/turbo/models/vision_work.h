// An encoder's work on some tiles, cut into pieces that steps can share out. It is integers only.
#pragma once

#include <array>

#include "turbo/models/vision_spec.h"
#include "turbo/weights/slice.h"

namespace turbo {

class VisionWork {
 public:
  // Every row passes one stage before any starts the next: `cut`, then `prepare` and `attend` for each layer, then
  // `project`.
  enum class Stage { cut, prepare, attend, project };

  // One stage of whole tiles, or of a part of one.
  struct Piece {
    Stage stage;
    int layer;  // of `prepare` and `attend`
    Range tiles;
    Range rows;  // of each, as PatchGrid counts them; in the last stage, whole tokens, and perhaps none
  };

  // A piece has at most `piece_rows` rows, which is what a product may take: OpLimits::tokens. In the last stage, whose
  // products take merged rows, that is rounded up to whole tokens.
  VisionWork(const VisionSpec& spec, const ImageShape& shape, int64_t piece_rows);

  const ImageShape& shape() const { return shape_; }
  const PatchGrid& grid() const { return grid_; }
  int64_t pieces() const { return (2 * layers_ + 2) * groups_ * parts_; }
  Piece piece(int64_t index) const;

  // About how many multiply-adds a piece takes, over all ranks.
  int64_t cost(int64_t index) const;
  // The pieces from `first` on that `budget` pays for: at least one, unless none is left.
  Range affordable(int64_t first, int64_t budget) const;

 private:
  ImageShape shape_;
  PatchGrid grid_;
  int64_t layers_;
  std::array<int64_t, 4> row_costs_;  // for each Stage
  int groups_, parts_;                // a stage takes the tiles in so many groups, and each in so many parts
};

}  // namespace turbo
