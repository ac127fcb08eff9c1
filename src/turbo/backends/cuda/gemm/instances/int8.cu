#include "turbo/backends/cuda/gemm/instances/instances.cuh"

namespace turbo::cuda {

template std::vector<GemmKernel> load_gemm_kernels<Quantized<8, 32>>();

}  // namespace turbo::cuda
