#include "turbo/backends/cuda/attention/phases.cuh"
#include "turbo/backends/cuda/kernels.h"

namespace turbo::cuda {

void launch(const RopeAndCache& op, const Launcher& launcher) { attention::launch_rope(op, 0, launcher); }

void launch(const Attention& op, const Launcher& launcher) {
  if (op.batch.decoding > 0) attention::launch_decode(op, launcher);
  if (op.batch.decoding == op.batch.sequences.rows) return;
  attention::launch_rope(op, op.batch.decoding, launcher);
  attention::launch_prefill(op, launcher);
}

void load_attention_kernels() {
  attention::load_decode_kernels();
  attention::load_rope_kernels();
  attention::load_prefill_kernels();
  attention::load_patch_kernels();
}

}  // namespace turbo::cuda
