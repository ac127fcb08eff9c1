// Where a model's weights come from: the tensors of the engine format, by name, one at a time.
#pragma once

#include <memory>
#include <string>

#include "turbo/core/tensor.h"

namespace turbo {

struct HostTensor {
  Tensor tensor;                // plain host memory; a 1-D array arrives as [1, n]
  std::shared_ptr<void> owner;  // keeps that memory alive
};

struct WeightSource {
  virtual ~WeightSource() = default;
  // Throws if there is no such tensor. A name may be asked for more than once.
  virtual HostTensor read(const std::string& name) = 0;
};

}  // namespace turbo
