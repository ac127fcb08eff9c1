// Times each product's candidates on the card itself, since the best tile for a V100 cannot be found on another card.
#pragma once

#include <string>
#include <vector>

#include "turbo/backends/cuda/gemm/gemm.h"
#include "turbo/core/device.h"

namespace turbo::cuda {

// The winners are kept in `file`, if that is not empty. A file that is damaged or cannot be written is ignored.
// With TURBO_TUNE_LOG=1, every candidate is timed anew and printed.
void tune(Gemm& gemm, const std::vector<Linear>& ops, const std::string& file, Device& device,
          const Launcher& launcher);

}  // namespace turbo::cuda
