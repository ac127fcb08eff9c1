#include "turbo/backends/cuda/gemm/formats.cuh"
#include "turbo/backends/cuda/kernels.h"

namespace turbo::cuda {
namespace {

constexpr int kThreads = 128;

// A thread takes 8 columns. The grid is [tokens, columns / (8 * kThreads)].
template <class Format>
__global__ void __launch_bounds__(kThreads) embed(PackedMatrix table, const int32_t* ids, float* out) {
  const int chunk = blockIdx.y * kThreads + threadIdx.x;
  if (chunk * 8 >= table.columns) return;
  const int row = min(static_cast<unsigned>(ids[blockIdx.x]), static_cast<unsigned>(table.rows - 1));
  float scale = table.row_terms[row].x;
  uint4 values;
  if constexpr (Format::kGroup == 0) {
    values = reinterpret_cast<const uint4*>(table.weights)[int64_t{row} * (table.padded_columns / 8) + chunk];
  } else {
    char* row_tile = table.row_tile(row / MmaTile::kRows);
    const auto* terms = reinterpret_cast<const half2*>(row_tile + Format::terms_at(table, chunk / 4));
    const half2 term = terms[Format::term_index(row % MmaTile::kRows)];
    values = Format::subtract_zero(Format::word_at(table, row_tile, row % MmaTile::kRows, chunk * Format::kTileLoads),
                                   __high2half2(term), table.code);
    scale *= __low2float(term);
  }
  const auto widen = [&](uint32_t first, uint32_t second) {
    const float2 a = __half22float2(as_half2(first)), b = __half22float2(as_half2(second));
    return float4{a.x * scale, a.y * scale, b.x * scale, b.y * scale};
  };
  auto* target = reinterpret_cast<float4*>(out + int64_t{blockIdx.x} * table.columns + chunk * 8);
  target[0] = widen(values.x, values.y);
  target[1] = widen(values.z, values.w);
}

}  // namespace

void launch(const Embed& op, const Launcher& launcher) {
  const dim3 grid(op.out.rows, ceil_div(op.out.columns, 8 * kThreads));
  with_format(op.table->shape.format, [&](auto format) {
    launcher("embed", embed<decltype(format)>, grid, kThreads, 0, PackedMatrix(*op.table), op.ids.as<const int32_t>(),
             op.out.as<float>());
  });
}

void load_embed_kernels() {
  for_each_format([](auto format) { load_kernel(embed<decltype(format)>); });
}

}  // namespace turbo::cuda
