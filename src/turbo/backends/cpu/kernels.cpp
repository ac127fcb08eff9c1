#include "turbo/backends/cpu/kernels.h"

#include <algorithm>
#include <iterator>
#include <string_view>

#include "turbo/core/error.h"

#ifdef TURBO_HAS_AVX2
#include <cpuid.h>
#endif

namespace turbo::cpu {

// Each puts its own kernels in the table, and leaves the rest.
namespace scalar {
void use_all(Kernels& kernels);
}
namespace avx2 {
void use_all(Kernels& kernels);
}
namespace avx512bw {
void use_all(Kernels& kernels);
}
namespace avx512vnni {
void use_integers(Kernels& kernels);
}
namespace avx512bf16 {
void use_bf16(Kernels& kernels);
}

namespace {

// Each goes on to the next only if both the compiler and the processor have it. Returns the last one's index.
int use_up_to([[maybe_unused]] int cap, Kernels& kernels) {
  int level = 0;
  scalar::use_all(kernels);
#ifdef TURBO_HAS_AVX2
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);  // gcc 9 has no builtin for it
  if (level == cap || !f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return level;
  ++level;
  avx2::use_all(kernels);
#endif
#ifdef TURBO_HAS_AVX512BW
  if (level == cap || !__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512vl")) {
    return level;
  }
  ++level;
  avx512bw::use_all(kernels);
#endif
#ifdef TURBO_HAS_AVX512VNNI
  if (level == cap || !__builtin_cpu_supports("avx512vnni")) return level;
  ++level;
  avx512vnni::use_integers(kernels);
#endif
#ifdef TURBO_HAS_AVX512BF16
  // Intel's server cores have the instruction too, but run it slower than the two multiply-adds that it replaces.
  if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd")) avx512bf16::use_bf16(kernels);
#endif
  return level;
}

}  // namespace

Kernels choose_kernels(const char* cap) {
  const std::string_view name = cap && *cap ? cap : kInstructionSets[std::size(kInstructionSets) - 1];
  const auto* found = std::find(std::begin(kInstructionSets), std::end(kInstructionSets), name);
  require<DeviceError>(found != std::end(kInstructionSets),
                       "TURBO_ISA: expected scalar, avx2, avx512bw or avx512, found '", name, "'");
  Kernels kernels{};
  kernels.isa = kInstructionSets[use_up_to(static_cast<int>(found - kInstructionSets), kernels)];
  return kernels;
}

const Product& product_for(const Kernels& kernels, const MatrixFormat& format) {
  if (format.quantized()) return format.fp8 ? kernels.fp8 : format.bits == 8 ? kernels.int8 : kernels.int4;
  return format.dtype == DType::bf16 ? kernels.bf16 : format.dtype == DType::f16 ? kernels.f16 : kernels.f32;
}

}  // namespace turbo::cpu
