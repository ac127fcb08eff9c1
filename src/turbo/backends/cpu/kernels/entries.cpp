#include "turbo/backends/cpu/kernels/entries.h"

namespace turbo::cpu::TURBO_KERNEL_ISA {

void use_all(Kernels& kernels) {
  use_floats(kernels);
#ifdef __AVX2__
  use_integers(kernels);
#endif
  kernels.finish = finish;
  kernels.normalize = normalize;
  kernels.turn = turn;
  kernels.cache_f16 = cache_f16;
  kernels.attend = attend;
  kernels.largest = largest;
  kernels.sum_exp = sum_exp;
  kernels.weigh = weigh;
  kernels.delta_net = delta_net;
  kernels.delta_net_replay = delta_net_replay;
  kernels.sigmoid_gate = sigmoid_gate;
}

}  // namespace turbo::cpu::TURBO_KERNEL_ISA
