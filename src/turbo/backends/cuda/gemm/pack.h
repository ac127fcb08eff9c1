// Into CudaMatrixLayout.
#pragma once

#include "turbo/backends/cuda/launch.cuh"
#include "turbo/ops/matrix.h"

namespace turbo::cuda {

// Uploads `part` through the scratch buffer, and packs its row r as row first_row + r * row_step.
void pack_rows(Matrix& matrix, const HostMatrix& part, int64_t first_row, int64_t row_step, const Launcher& launcher);

void load_pack_kernels();

}  // namespace turbo::cuda
