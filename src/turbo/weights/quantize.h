// Quantising without calibration data.
#pragma once

#include "turbo/ops/matrix.h"

namespace turbo {

// Fills the weight, scales and zeros of `target` from finite [rows, columns] floats. Without zeros, a group's largest
// magnitude becomes the largest integer. With them, each group takes the grid, of a few, with the least squared error.
// Throws ModelError if a scale overflows its type.
void quantize(const Tensor& dense, const HostMatrix& target);

}  // namespace turbo
