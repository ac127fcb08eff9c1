#include "turbo/backends/cpu/kernels/entries.h"

#define TURBO_QUOTE(word) #word
#define TURBO_NAME_OF(macro) TURBO_QUOTE(macro)

namespace turbo::cpu::TURBO_KERNEL_ISA {

Kernels kernels() {
  return {TURBO_NAME_OF(TURBO_KERNEL_ISA),
          linear,
          attend,
          largest,
          sum_exp,
          weigh,
          delta_net,
          delta_net_replay,
          sigmoid_gate};
}

}  // namespace turbo::cpu::TURBO_KERNEL_ISA
