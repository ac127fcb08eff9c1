// Attention for the sequences that are not decoding.
#include "turbo/backends/cuda/attention/flash.cuh"
#include "turbo/backends/cuda/attention/phases.cuh"

namespace turbo::cuda::attention {

void launch_prefill(const Attention& op, const Launcher& launcher) {
  with_layout(op.cache, [&](auto dim, auto bits) {
    using Problem = Prompts<dim, bits>;
    Flash<Problem>::launch("prefill attention", Problem(op), launcher);
  });
}

void load_prefill_kernels() {
  for_each_layout([](auto dim, auto bits) { Flash<Prompts<dim, bits>>::load(); });
}

}  // namespace turbo::cuda::attention
