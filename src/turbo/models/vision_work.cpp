#include "turbo/models/vision_work.h"

#include <algorithm>

namespace turbo {

VisionWork::VisionWork(const VisionSpec& spec, const ImageShape& shape, int64_t piece_rows)
    : shape_(shape), grid_(grid_of(spec, shape)), layers_(spec.layers.size()) {
  const int64_t hidden = spec.hidden, tile_rows = grid_.tile_rows();
  row_costs_ = {hidden * spec.patch_columns(), hidden * 3 * hidden, hidden * (hidden + 2 * (spec.width + tile_rows)),
                hidden * 2 * std::max(spec.projector.width, spec.hidden)};
  groups_ = ceil_div(shape.tiles, std::max<int64_t>(piece_rows / tile_rows, 1));
  parts_ = ceil_div(tile_rows, piece_rows);
}

VisionWork::Piece VisionWork::piece(int64_t index) const {
  const int64_t step = index / (groups_ * parts_), last = 2 * layers_ + 1;
  const Stage stage = step == 0      ? Stage::cut
                      : step == last ? Stage::project
                      : step % 2     ? Stage::prepare
                                     : Stage::attend;
  const Shard part{static_cast<int>(index % parts_), parts_};
  const int merged = grid_.merge * grid_.merge;
  return {stage, static_cast<int>((step - 1) / 2),
          share_of(shape_.tiles, {static_cast<int>(index / parts_ % groups_), groups_}),
          stage == Stage::project ? share_of(grid_.patches() / merged, part).times(merged)
                                  : share_of(grid_.tile_rows(), part)};
}

int64_t VisionWork::cost(int64_t index) const {
  const Piece costed = piece(index);
  return costed.tiles.count * costed.rows.count * row_costs_[static_cast<int>(costed.stage)];
}

Range VisionWork::affordable(int64_t first, int64_t budget) const {
  int64_t end = first;
  for (; end < pieces(); ++end) {
    budget -= cost(end);
    if (budget < 0 && end > first) break;
  }
  return {first, end - first};
}

}  // namespace turbo
