#include <algorithm>
#include <cstring>

#include "turbo/backends/cpu/launch.h"
#include "turbo/core/math.h"

namespace turbo::cpu {

void launch(const Resources& cpu, const CopyBlocks& op) {
  constexpr int64_t kTaskBytes = kMiB / 4;
  const int64_t block_bytes = op.pool.columns * size_of(op.pool.dtype), parts = ceil_div(block_bytes, kTaskBytes);
  cpu.pool.run(op.copies.rows * parts, [&](int64_t task) {
    const BlockCopy& copy = *op.copies.row<BlockCopy>(task / parts);
    const int64_t first = task % parts * kTaskBytes;
    std::memcpy(op.pool.row<char>(copy.target) + first, op.pool.row<char>(copy.source) + first,
                std::min(kTaskBytes, block_bytes - first));
  });
}

}  // namespace turbo::cpu
