// The MixExperts op. One kernel routes the tokens and sorts their choices by expert, two grouped products multiply
// tiles of an expert's tokens, and a last pass adds each token's terms. Every grid follows from the shapes alone.
#pragma once

#include <string>
#include <vector>

#include "turbo/backends/cuda/launch.cuh"
#include "turbo/ops/ops.h"

namespace turbo::cuda {

void load_expert_kernels();

// The kernels that could multiply the experts. Each is right for any number of tokens.
std::vector<std::string> variants(const MixExperts& op);
void launch(const MixExperts& op, size_t variant, const Launcher& launcher);
// With the one whose tiles suit the number of tokens that an expert can expect.
void launch(const MixExperts& op, const Launcher& launcher);

}  // namespace turbo::cuda
