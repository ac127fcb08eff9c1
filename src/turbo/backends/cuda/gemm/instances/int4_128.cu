#include "turbo/backends/cuda/gemm/instances/instances.cuh"

namespace turbo::cuda {

template std::vector<GemmKernel> load_gemm_kernels<Quantized<4, 128>>();

}  // namespace turbo::cuda
