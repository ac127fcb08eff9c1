// Attention for the sequences that are not decoding.
#include "turbo/backends/cuda/attention/flash.cuh"
#include "turbo/backends/cuda/attention/phases.cuh"

namespace turbo::cuda::attention {

void launch_prefill(const Attention& op, const Launcher& launcher) {
  with_layout(op.cache,
              [&](auto dim, auto bits) { flash::launch("prefill attention", Prompts<dim, bits>(op), launcher); });
}

void load_prefill_kernels() {
  for_each_layout([](auto dim, auto bits) { flash::load<Prompts<dim, bits>>(); });
}

}  // namespace turbo::cuda::attention
