// How a Linear's kernels go through a block: a slice of the columns at a time, which stays in the cache for all tokens.
#pragma once

#include "turbo/backends/cpu/kernels.h"
#include "turbo/backends/cpu/kernels/product.h"

namespace turbo::cpu::TURBO_KERNEL_ISA {

// Calls visit(index, first column, columns). The odd one comes first, so that the last has a whole slice to prefetch.
template <class Visit>
TURBO_INLINE void for_each_slice(int64_t columns, Visit visit) {
  int64_t count = (columns - 1) % kSliceColumns + 1;
  for (int64_t index = 0, first = 0; first < columns; ++index, first += count, count = kSliceColumns) {
    visit(index, first, count);
  }
}

// Calls visit(inputs, panels, upcoming, resume). Prefetching keeps a slice ahead, and runs on into the next block.
template <class Visit>
TURBO_INLINE void for_each_slice(const LinearBlock& block, Visit visit) {
  const PanelLayout& layout = *block.layout;
  const int count = (block.rows + kMatrixRows - 1) / kMatrixRows * (kMatrixRows / kPanelRows);
  const uint8_t* const start = block.panels + kBiasBytes;
  const uint8_t* data = start;
  for (int panel = 0; panel < count; ++panel) __builtin_prefetch(block.panels + panel * layout.panel_bytes);  // biases
  for_each_slice(layout.columns, [&](int64_t index, int64_t first, int64_t columns) {
    const int64_t bytes = layout.slice_bytes * columns / kSliceColumns;
    const uint8_t* next =
        first + columns < layout.columns ? data + layout.slice_bytes : start + count * layout.panel_bytes;
    visit(block.inputs + index * block.slice_stride, Panels{data, layout.panel_bytes, count, columns, &layout},
          Upcoming{next, layout.panel_bytes, bytes}, index > 0);
    data += bytes;
  });
}

TURBO_INLINE Floats load_scales(const PanelLayout& layout, const uint8_t* group, int row) {
  return layout.format.dtype == DType::f16   ? load_f16(group + 2 * row)
         : layout.format.dtype == DType::f32 ? load(group + 4 * row)
                                             : from_bits(load_u16(group + 2 * row) << 16);
}

template <int Bits>
TURBO_INLINE Floats load_zeros(const PanelLayout& layout, const uint8_t* group, int row) {
  return layout.format.zeros ? to_floats(load_u8(group + layout.zeros_offset + row)) : broadcast(1 << (Bits - 1));
}

}  // namespace turbo::cpu::TURBO_KERNEL_ISA
