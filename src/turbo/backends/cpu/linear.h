#pragma once

#include "turbo/backends/cpu/launch.h"

namespace turbo::cpu {

// A matrix, and some tokens' inputs in the form that its kernel reads. Linear and MixExperts share it.
class StagedProduct {
 public:
  // `room` has staged_bytes(tokens, the matrix's columns).
  StagedProduct(const Kernels& kernels, const Matrix& matrix, int64_t tokens, uint8_t* room);

  void stage(int64_t token, const float* x) const;

  // Fills in the rest of `block`, and computes it. `first_row` is a multiple of kMatrixRows.
  void multiply(int64_t first_token, int64_t first_row, LinearBlock block) const;

 private:
  const Kernels& kernels_;
  const Product& product_;
  PanelLayout layout_;
  const uint8_t* panels_;
  uint8_t* inputs_;  // [slices, tokens, Product::input_bytes]
  int64_t slice_stride_;
};

}  // namespace turbo::cpu
