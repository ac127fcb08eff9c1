// The ops whose kernels keep no state. Each file also has a function that loads its kernels.
#pragma once

#include "turbo/backends/cuda/launch.cuh"
#include "turbo/ops/ops.h"

namespace turbo::cuda {

// step.cu
void launch(const BeginStep& op, const Launcher& launcher);
void launch(const Accept& op, const Launcher& launcher);
void launch(const CopyBlocks& op, const Launcher& launcher);
void load_step_kernels();

// embed.cu
void launch(const Embed& op, const Launcher& launcher);
void load_embed_kernels();

// norm.cu
void launch(const RmsNorm& op, const Launcher& launcher);
void launch(const GatherColumns& op, const Launcher& launcher);
void launch(const Scale& op, const Launcher& launcher);
void load_norm_kernels();

// attention/
void launch(const RopeAndCache& op, const Launcher& launcher);
void launch(const Attention& op, const Launcher& launcher);
void load_attention_kernels();

// delta_net/
void launch(const DeltaNet& op, const Launcher& launcher);
void load_delta_net_kernels();

// probe.cu
void read_through(const Tensor& bytes, const Launcher& launcher);

// sample.cu
void launch(const Sample& op, const Launcher& launcher);
void load_sample_kernels();

// vision.cu
void launch(const CutPatches& op, const Launcher& launcher);
void launch(const AddAndNorm& op, const Launcher& launcher);
void launch(const PatchRope& op, const Launcher& launcher);
void launch(const PatchAttention& op, const Launcher& launcher);
void load_vision_kernels();

}  // namespace turbo::cuda
