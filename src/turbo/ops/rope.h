#pragma once

#include "turbo/core/math.h"

namespace turbo {

// Multimodal RoPE gives a token a position in time, in height and in width.
inline constexpr int kRopeAxes = 3;

// The axes take turns among a head's pairs, until height and width have had this many each. The rest are time's.
struct RopeSections {
  int height = 0;
  int width = 0;

  constexpr bool any() const { return height > 0 || width > 0; }
  TURBO_HOST_DEVICE constexpr int axis(int pair) const {
    return pair % 3 == 1 && pair < 3 * height ? 1 : pair % 3 == 2 && pair < 3 * width ? 2 : 0;
  }
};

}  // namespace turbo
