// Checked copies and fills of contiguous tensors.
#pragma once

#include "turbo/core/allocator.h"

namespace turbo {

// If either side is plain host memory, this waits for the copy. Between buffers it only enqueues it.
void copy(Allocator& allocator, const Tensor& target, const Tensor& source, Stream& stream);

void fill(Allocator& allocator, const Tensor& target, uint8_t byte, Stream& stream);

}  // namespace turbo
