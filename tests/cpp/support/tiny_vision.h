// Small vision encoders. A TinyModel whose spec has one makes its weights too.
#pragma once

#include "turbo/models/vision_spec.h"

namespace turbo::test {

enum class Tower {
  intern,        // InternViT-300M: a class token, layer scale, and a norm of whole tokens
  intern_large,  // InternViT-6B: also RMSNorm, q/k norm, an odd number of heads, and tokens by columns
  siglip,        // with Idefics3's connector: 4x4 patches a token, and one matrix
  qwen,          // pictures of any size, stretched positions, RoPE, and heads of 72
};

// Patches are 3 pixels a side, and a tile is 24. `format` is that of the layers, and with groups it widens them.
VisionSpec tiny_vision_spec(Tower tower, const MatrixFormat& format = {});

// Seeded noise, as ImageShape lays it out.
std::vector<uint8_t> random_pixels(const ImageShape& shape, uint32_t seed = 1);

}  // namespace turbo::test
