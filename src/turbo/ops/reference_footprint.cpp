#include "turbo/ops/footprint.h"

namespace turbo {

Footprint reference_footprint() {
  Footprint footprint;
  footprint.activation = DType::f32;
  footprint.stored_head_dim = [](int head_dim) { return head_dim; };
  // Each row is kept as fp32 weights and then its bias, whatever the format.
  footprint.matrix_bytes = [](const MatrixShape& shape) {
    return shape.rows * (shape.columns + 1) * size_of(DType::f32);
  };
  footprint.scratch_bytes = [](const OpLimits&) { return int64_t{0}; };
  return footprint;
}

}  // namespace turbo
