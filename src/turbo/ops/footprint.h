// The memory that each kind of back end takes. These are pure functions, so that a plan for a card needs neither the
// card nor its library, and the back ends take their sizes from here, so that the plan is true.
#pragma once

#include <cstdint>

#include "turbo/core/math.h"
#include "turbo/ops/kv_layout.h"
#include "turbo/ops/matrix.h"

namespace turbo {

enum class BackendKind { reference, cpu, cuda };

// The most that ops will be asked to do.
struct OpLimits {
  int64_t tokens = 0;  // a step
  int64_t sequences = 0;
  int64_t context = 0;
  int64_t heads = 0;
  int64_t head_dim = 0;
  int64_t vocabulary = 0;
  int64_t matrix_columns = 0;
  int64_t quantized_elements = 0;  // rows * columns of the largest quantised matrix
  int threads = 1;                 // of the CPU back end
  int64_t recurrent_heads = 0;     // DeltaNet's value heads
  int64_t chosen_experts = 0;      // for one token
  int64_t expert_inputs = 0;
  int64_t expert_width = 0;
};

struct Footprint {
  DType activation;
  int (*stored_head_dim)(int head_dim);
  int64_t (*matrix_bytes)(const MatrixShape& shape);
  // The one buffer that a back end keeps for the inner use of its ops.
  int64_t (*scratch_bytes)(const OpLimits& limits);

  int stored_dim(int head_dim, int kv_bits) const {
    return round_up(stored_head_dim(head_dim), kv_bits == 16 ? 1 : kKvGroup);
  }
};

Footprint reference_footprint();
Footprint cpu_footprint();
Footprint cuda_footprint();

inline Footprint footprint_of(BackendKind kind) {
  return kind == BackendKind::cuda  ? cuda_footprint()
         : kind == BackendKind::cpu ? cpu_footprint()
                                    : reference_footprint();
}

}  // namespace turbo
