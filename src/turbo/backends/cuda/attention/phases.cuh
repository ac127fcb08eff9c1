// What the files of this folder offer to attention.cu.
#pragma once

#include "turbo/backends/cuda/launch.cuh"
#include "turbo/ops/ops.h"

namespace turbo::cuda::attention {

void launch_decode(const Attention& op, const Launcher& launcher);
void launch_rope(const RopeAndCache& op, int first_token, const Launcher& launcher);
void launch_prefill(const Attention& op, const Launcher& launcher);

void load_decode_kernels();
void load_rope_kernels();
void load_prefill_kernels();
void load_patch_kernels();

}  // namespace turbo::cuda::attention
