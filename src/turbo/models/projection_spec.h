#pragma once

#include <string>

#include "turbo/ops/matrix.h"

namespace turbo {

// How one projection is stored. Its shape follows from the sizes around it.
struct ProjectionSpec {
  MatrixFormat format;
  bool bias = false;
  // Empty, or the name of an int32 tensor: stored column c takes input column_order[c] (GPTQ's act-order).
  // Projections of one input are fused if their formats and these names are equal.
  std::string column_order;
};

}  // namespace turbo
