// The one symbol that a CUDA library exports.
#pragma once

#include "turbo/backends/factory.h"

// Returns a back end that the caller owns, or null if the library was built from another interface than `build_id`.
// Other failures are thrown: the library and the runtime share one C++ runtime.
extern "C" __attribute__((visibility("default"))) turbo::Backend* turbo_open_cuda(const char* build_id,
                                                                                  const turbo::BackendOptions* options);
