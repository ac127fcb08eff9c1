// Where a sequence's recurrent state lies in the cache's pool.
//
// The pool has one size of block: a page of all the attention layers. That may be less than one head's state, and
// need not be a power of two. So a state is cut into small units, which fill the sequence's blocks in order, as many
// whole ones to a block as fit. Each layer has a range of the units. A state is copied by copying its blocks.
//
// Nothing need be cleared: a sequence whose start is 0 begins from zeros, whatever its blocks hold. Parts of a state
// may stay unwritten, so they may hold anything, NaN included.
#pragma once

#include <cstdint>

#include "turbo/core/math.h"
#include "turbo/core/tensor.h"

namespace turbo {

inline constexpr int kStateUnit = 128;                                  // fp32 values
inline constexpr int64_t kStateUnitBytes = kStateUnit * sizeof(float);  // no page is smaller

// How many blocks hold a state of that many units.
constexpr int64_t state_blocks(int64_t units, int64_t block_bytes) {
  return ceil_div(units, block_bytes / kStateUnitBytes);
}

// One layer's share of every sequence's state.
struct StateCache {
  Tensor pool;  // [blocks, any] f16: the whole pool
  int first_unit = 0;
};

// Finds a layer's units. Kernels take it by value.
class StateUnits {
 public:
  // `table` is Batch::states.
  StateUnits(const StateCache& cache, const Tensor& table)
      : pool_(cache.pool.as<char>()),
        table_(table.as<int32_t>()),
        block_stride_(cache.pool.stride * size_of(cache.pool.dtype)),
        table_stride_(table.stride),
        units_a_block_(cache.pool.columns * size_of(cache.pool.dtype) / kStateUnitBytes),
        first_unit_(cache.first_unit) {}

  // `sequence` counts in the batch, and `unit` in the layer.
  TURBO_HOST_DEVICE float* at(int sequence, int unit) const {
    const unsigned index = first_unit_ + unit;
    const int32_t block = table_[sequence * table_stride_ + index / units_a_block_];
    return reinterpret_cast<float*>(pool_ + block * block_stride_ + index % units_a_block_ * kStateUnitBytes);
  }

 private:
  char* pool_;
  const int32_t* table_;
  int64_t block_stride_, table_stride_;
  unsigned units_a_block_, first_unit_;
};

}  // namespace turbo
