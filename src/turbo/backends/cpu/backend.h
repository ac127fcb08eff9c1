#pragma once

#include <memory>

#include "turbo/ops/backend.h"

namespace turbo {

// It runs the best instruction set that the processor has, up to TURBO_ISA. The caller is one of the `threads`.
// A token's results depend on neither its batch, its pages nor the number of threads.
std::unique_ptr<Backend> make_cpu_backend(int threads, Checks checks);

// One for each physical core that this process may run on, within its container's quota.
int default_threads();

}  // namespace turbo
