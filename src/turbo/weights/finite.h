#pragma once

#include "turbo/core/tensor.h"

namespace turbo {

// Whether a tensor of a float type is free of NaNs and infinities.
bool all_finite(const Tensor& tensor);

}  // namespace turbo
