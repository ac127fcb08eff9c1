#include "turbo/backends/cuda/gemm/formats.cuh"
#include "turbo/backends/cuda/kernels.h"

namespace turbo::cuda {
namespace {

constexpr int kThreads = 128;

// A thread takes 8 columns. The grid is [tokens, columns / (8 * kThreads)].
template <class Format>
__global__ void __launch_bounds__(kThreads) embed(PackedMatrix table, const int32_t* ids, float* out) {
  await_inputs();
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
    const half2 term = terms[row % MmaTile::kRows];
    values = Format::subtract_zero(Format::word_at(table, row_tile, row % MmaTile::kRows, chunk * Format::kTileLoads),
                                   __high2half2(term), table.code);
    scale *= __low2float(term);
  }
  const uint32_t pairs[] = {values.x, values.y, values.z, values.w};
  float* tile = out + int64_t{blockIdx.x} * table.columns + chunk / 4 * MmaTile::kDepth;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = __half22float2(as_half2(pairs[i]));
    *reinterpret_cast<float2*>(tile + pair_column<Format>(chunk % 4, i)) = {pair.x * scale, pair.y * scale};
  }
}

}  // namespace

void launch(const Embed& op, const Launcher& launcher) {
  const dim3 grid(op.out.rows, ceil_div(op.out.columns, 8 * kThreads));
  with_format(op.table->shape.format, [&](auto format) {
    launcher.early("embed", embed<decltype(format)>, grid, kThreads, 0, PackedMatrix(*op.table),
                   op.ids.as<const int32_t>(), op.out.as<float>());
  });
}

void load_embed_kernels() {
  for_each_format([](auto format) { load_kernel(embed<decltype(format)>); });
}

}  // namespace turbo::cuda
