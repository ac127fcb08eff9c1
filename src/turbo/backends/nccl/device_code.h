#pragma once

#include <string>

namespace turbo::nccl {

// Whether a shared library holds CUDA kernels, of which none runs on this architecture (70 for a V100).
// A file that cannot be understood gets the benefit of the doubt.
bool lacks_code_for(const std::string& path, int architecture);

}  // namespace turbo::nccl
