#include "turbo/backends/cuda/gemm/large.h"

#include <cutlass/gemm/threadblock/default_mma.h>

#include "turbo/backends/cuda/gemm/product.cuh"

namespace turbo::cuda {
namespace {

using cutlass::gemm::GemmShape;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

#if TURBO_CUDA_ARCH == 70
using Architecture = cutlass::arch::Sm70;
using Instruction = GemmShape<8, 8, 4>;
#elif TURBO_CUDA_ARCH == 75
using Architecture = cutlass::arch::Sm75;
using Instruction = GemmShape<16, 8, 8>;
#else
using Architecture = cutlass::arch::Sm80;
using Instruction = GemmShape<16, 8, 16>;
#endif

constexpr int kDepth = 32, kWarpSide = 64;
constexpr int kPitch = kWarpSide + 8;

template <int Rows>
struct Large {
  // CUTLASS's M is our tokens, and its N our rows.
  using Loop = typename cutlass::gemm::threadblock::DefaultMma<
      cutlass::half_t, RowMajor, 8, cutlass::half_t, ColumnMajor, 8, float, RowMajor, cutlass::arch::OpClassTensorOp,
      Architecture, GemmShape<kLargeTokens, Rows, kDepth>, GemmShape<kWarpSide, kWarpSide, kDepth>, Instruction,
      kArch >= 80 ? 4 : 2, cutlass::arch::OpMultiplyAdd>::ThreadblockMma;
  using X = typename Loop::IteratorA;
  using Weights = typename Loop::IteratorB;
  static constexpr int kThreads = Loop::WarpCount::kCount * kWarp;
  static constexpr int kSharedBytes = std::max<int>(sizeof(typename Loop::SharedStorage), kLargeTokens * kPitch * 4);

  // Some rows of the matrix, in fp16.
  struct Slab {
    typename X::Params x_layout;
    typename Weights::Params layout;
    half* weights;
    int first_row, rows;
  };
};

template <int Rows>
__global__ void __launch_bounds__(Large<Rows>::kThreads, 1)
    gemm(const Product p, const typename Large<Rows>::Slab slab) {
  using Loop = typename Large<Rows>::Loop;
  extern __shared__ __align__(16) float large_shared[];
  const int thread = threadIdx.x, lane = thread % kWarp, warp = cutlass::canonical_warp_idx_sync();
  const int first_token = blockIdx.x * kLargeTokens, first_row = blockIdx.y * Rows, columns = p.matrix.columns;

  const auto elements = [](const half* data) { return reinterpret_cast<cutlass::half_t*>(const_cast<half*>(data)); };
  typename Large<Rows>::X x(slab.x_layout, elements(p.x), {p.tokens, columns}, thread, {first_token, 0});
  typename Large<Rows>::Weights weights(slab.layout, elements(slab.weights), {columns, slab.rows}, thread,
                                        {0, first_row});
  typename Loop::FragmentC sums;
  sums.clear();
  Loop loop(*reinterpret_cast<typename Loop::SharedStorage*>(large_shared), thread, warp, lane);
  loop(ceil_div(columns, kDepth), sums, x, weights, sums);

  // The warps of 64 rows at a time lay their sums out as [tokens][kPitch], for all to store.
#pragma unroll 1
  for (int turn = 0; turn < Loop::WarpCount::kN; ++turn) {
    __syncthreads();
    if (warp / Loop::WarpCount::kM == turn) {
      float* table = large_shared + warp % Loop::WarpCount::kM * kWarpSide * kPitch;
      typename Loop::Operator::IteratorC({table, RowMajor(kPitch)}, lane).store(sums);
    }
    __syncthreads();
    constexpr int kAcross = kWarpSide / 4, kBatch = 4;
    const int offset = thread % kAcross * 4, row = first_row + turn * kWarpSide + offset;
    if (row >= slab.rows) continue;
    const auto fetch = [&](auto& tokens, auto& four) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        four[i] = *reinterpret_cast<const float4*>(large_shared + (tokens[i] - first_token) * kPitch + offset);
      }
    };
    FourRows(p, slab.first_row + row)
        .store<kBatch>(first_token + thread / kAcross, Large<Rows>::kThreads / kAcross,
                       min(first_token + kLargeTokens, p.tokens), fetch);
  }
}

constexpr int kExpandThreads = 256;

// A warp expands one record. The grid is [records / warps, row tiles].
template <class Format>
__global__ void __launch_bounds__(kExpandThreads) expand(PackedMatrix matrix, int first_tile, half* out) {
  const int lane = threadIdx.x % kWarp, record = (blockIdx.x * kExpandThreads + threadIdx.x) / kWarp;
  if (record * CudaMatrixLayout::kRecordColumns >= matrix.padded_columns) return;
  typename Format::template Strip<Format::kRecordTiles> strip;
  strip.load(matrix, matrix.row_tile(first_tile + blockIdx.y), record, lane);
#pragma unroll
  for (int tile = 0; tile < Format::kRecordTiles; ++tile) {
    uint4 a[MmaTile::kAChunks];
    strip.template unpack<true>(tile, a);
#pragma unroll
    for (int i = 0; i < MmaTile::kAChunks; ++i) {
      const int64_t row = blockIdx.y * MmaTile::kRows + weight_row(lane, i);
      const int chunk = (record * Format::kRecordTiles + tile) * 4 + MmaTile::a_chunk(lane, i);
      reinterpret_cast<uint4*>(out + row * matrix.padded_columns)[chunk] = a[i];
    }
  }
}

// Dequantises whole row tiles to [rows, padded columns] fp16, still divided by their rows' scales.
void expand_rows(const Matrix& matrix, int first_row, int rows, half* out, const Launcher& launcher) {
  const PackedMatrix packed(matrix);
  const dim3 grid(ceil_div(packed.padded_columns / CudaMatrixLayout::kRecordColumns, kExpandThreads / kWarp),
                  ceil_div(rows, MmaTile::kRows));
  with_format(matrix.shape.format, [&](auto format) {
    using Format = decltype(format);
    if constexpr (Format::kGroup != 0) {
      launcher("expand", expand<Format>, grid, kExpandThreads, 0, packed, first_row / MmaTile::kRows, out);
    }
  });
}

template <int Rows>
void launch_slabs(const Linear& op, const Launcher& launcher) {
  const Product p(op, launcher);
  const bool quantized = op.matrix->shape.format.quantized();
  int slab_rows = p.matrix.rows;
  if (quantized) {
    const int64_t fitting = launcher.scratch_bytes / (int64_t{p.matrix.padded_columns} * 2) / MmaTile::kRows;
    const int64_t tiles = p.matrix.padded_rows / MmaTile::kRows, slabs = ceil_div(tiles, fitting);
    slab_rows = std::min(round_up(ceil_div(tiles, slabs), Rows / MmaTile::kRows), fitting) * MmaTile::kRows;
  }
  for (int first = 0; first < p.matrix.rows; first += slab_rows) {
    const typename Large<Rows>::Slab slab{RowMajor(p.matrix.columns), ColumnMajor(p.matrix.padded_columns),
                                          reinterpret_cast<half*>(quantized ? launcher.scratch : p.matrix.weights),
                                          first, std::min(slab_rows, p.matrix.rows - first)};
    if (quantized) expand_rows(*op.matrix, first, slab.rows, slab.weights, launcher);
    const dim3 grid(ceil_div(p.tokens, kLargeTokens), ceil_div(slab.rows, Rows));
    launcher("the large GEMM", gemm<Rows>, grid, Large<Rows>::kThreads, Large<Rows>::kSharedBytes, p, slab);
  }
}

}  // namespace

void launch_large(const Linear& op, int rows, const Launcher& launcher) {
  rows == 128 ? launch_slabs<128>(op, launcher) : launch_slabs<256>(op, launcher);
}

void load_large_kernels() {
  load_kernel(gemm<128>, Large<128>::kSharedBytes);
  load_kernel(gemm<256>, Large<256>::kSharedBytes);
  for_each_format([](auto format) {
    using Format = decltype(format);
    if constexpr (Format::kGroup != 0) load_kernel(expand<Format>);
  });
}

}  // namespace turbo::cuda
