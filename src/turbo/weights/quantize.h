// Quantising without calibration data.
#pragma once

#include "turbo/ops/matrix.h"

namespace turbo {

// Fills the weight, scales and zeros of `target` from finite [rows, columns] floats. With 8 bits and no zeros, a
// group's largest magnitude becomes the largest integer. Otherwise each group takes the grid, of a few, that fits best.
// `emphasis` is optional, and [1, columns] f32: how much each column's error counts in that.
// Throws ModelError if a scale overflows its type.
void quantize(const Tensor& dense, const HostMatrix& target, const Tensor& emphasis = {});

}  // namespace turbo
