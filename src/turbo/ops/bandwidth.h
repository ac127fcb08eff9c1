#pragma once

#include "turbo/ops/backend.h"

namespace turbo {

// The bytes a second at which the device streams its memory, measured on a buffer that no cache holds.
double read_bandwidth(Backend& backend);

}  // namespace turbo
