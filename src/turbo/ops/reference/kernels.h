#pragma once

#include "turbo/ops/ops.h"

namespace turbo::reference {

// [columns + 1]: the row's weights, then its bias.
inline float* stored_row(const Matrix& matrix, int64_t row) {
  return matrix.storage->as<float>() + row * (matrix.shape.columns + 1);
}

void pack(Matrix& matrix, const HostMatrix& part, int64_t first_row, int64_t row_step);

void run(const BeginStep& op);
void run(const CopyBlocks& op);
void run(const Embed& op);
void run(const RmsNorm& op);
void run(const GatherColumns& op);
void run(const Linear& op);
void run(const MixExperts& op);
void run(const Scale& op);
void run(const RopeAndCache& op);
void run(const Attention& op);
void run(const DeltaNet& op);
void run(const Sample& op);
void run(const Accept& op);
void run(const CutPatches& op);
void run(const AddAndNorm& op);
void run(const PatchRope& op);
void run(const PatchAttention& op);

}  // namespace turbo::reference
