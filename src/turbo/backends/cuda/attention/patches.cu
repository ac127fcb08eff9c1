// PatchAttention. Heads are padded with zeros on their way to shared memory.
#include "turbo/backends/cuda/attention/flash.cuh"
#include "turbo/backends/cuda/attention/phases.cuh"
#include "turbo/backends/cuda/kernels.h"

namespace turbo::cuda {
namespace attention {
namespace {

using Narrow = Patches<64>;
using Middle = Patches<kArch == 90 ? 80 : 96>;  // for heads of 72: only wgmma can take half a slab
using Wide = Patches<kMaxPatchHeadDim>;

void launch_patches(const PatchAttention& op, const Launcher& launcher) {
  const int head_dim = op.queries.columns / op.heads;
  const auto launch = [&](auto problem) { Flash<decltype(problem)>::launch("PatchAttention", problem, launcher); };
  if (head_dim <= Narrow::kDim) return launch(Narrow(op, head_dim));
  if (head_dim <= Middle::kDim) return launch(Middle(op, head_dim));
  launch(Wide(op, head_dim));
}

}  // namespace

void load_patch_kernels() {
  Flash<Narrow>::load();
  Flash<Middle>::load();
  Flash<Wide>::load();
}

}  // namespace attention

void launch(const PatchAttention& op, const Launcher& launcher) { attention::launch_patches(op, launcher); }

}  // namespace turbo::cuda
