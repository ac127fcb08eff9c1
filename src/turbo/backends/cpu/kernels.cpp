#include "turbo/backends/cpu/kernels.h"

#include <string_view>

#include "turbo/core/error.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace turbo::cpu {

Kernels choose_kernels(const char* cap) {
  const std::string_view name = cap ? cap : "";
  require<DeviceError>(name.empty() || name == "scalar" || name == "avx2" || name == "avx512",
                       "TURBO_ISA: expected scalar, avx2 or avx512, found '", name, "'");
#ifdef __x86_64__
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);  // gcc 9 has no builtin for it
  if (name != "scalar" && f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return avx2::kernels();
  }
#endif
  return scalar::kernels();
}

}  // namespace turbo::cpu
