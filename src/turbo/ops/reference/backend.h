#pragma once

#include <memory>

#include "turbo/ops/backend.h"

namespace turbo {

// The plain statement of every op, against which the other back ends are checked: simple loops on one thread, with
// fp32 activations, an fp16 cache, and sums in double.
std::unique_ptr<Backend> make_reference_backend(Checks checks);

}  // namespace turbo
