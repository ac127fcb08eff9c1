#include "turbo/backends/cuda/attention/phases.cuh"
#include "turbo/backends/cuda/kernels.h"

namespace turbo::cuda {

void launch(const Attention& op, const Launcher& launcher) {
  launch(static_cast<const RopeAndCache&>(op), launcher);
  if (op.batch.decoding > 0) attention::launch_decode(op, launcher);
  if (op.batch.decoding < op.batch.sequences.rows) attention::launch_prefill(op, launcher);
  if (op.cache.bits != 16 || op.gate) attention::launch_rotate_back(op, launcher);
}

void load_attention_kernels() {
  attention::load_decode_kernels();
  attention::load_prefill_kernels();
  attention::load_rope_kernels();
  attention::load_rotate_back_kernel();
}

}  // namespace turbo::cuda
