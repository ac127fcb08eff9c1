#include "turbo/backends/cuda/gemm/pack.h"

#include <algorithm>
#include <type_traits>
#include <utility>

#include "turbo/backends/cuda/gemm/formats.cuh"

namespace turbo::cuda {
namespace {

constexpr int kThreads = 256;

// Contiguous copies of some rows of a HostMatrix's tensors.
struct Upload {
  const void *weight, *scales, *bias;
  const uint8_t* zeros;
  MatrixFormat format;
  DType bias_dtype;
  int first_row, row_step;
};

__device__ float read_float(const void* values, DType dtype, int64_t index) {
  if (dtype == DType::f32) return static_cast<const float*>(values)[index];
  if (dtype == DType::f16) return __half2float(static_cast<const half*>(values)[index]);
  return __uint_as_float(uint32_t{static_cast<const uint16_t*>(values)[index]} << 16);
}

// The power of two that brings the largest of a row's `count` values to just under 2^top.
__device__ int normalizing_exponent(const void* values, DType dtype, int count, int top) {
  __shared__ float largest_of_warp[kThreads / kWarp];
  float largest = 0;
  for (int i = threadIdx.x; i < count; i += kThreads) {
    largest = fmaxf(largest, fabsf(read_float(values, dtype, int64_t{blockIdx.x} * count + i)));
  }
  largest = warp_max(largest);
  if (threadIdx.x % kWarp == 0) largest_of_warp[threadIdx.x / kWarp] = largest;
  __syncthreads();
  for (const float other : largest_of_warp) largest = fmaxf(largest, other);
  const int exponent = static_cast<int>(__float_as_uint(largest) >> 23) - 126;
  return max(exponent, -64) - top;
}

// Columns 0 to 7 in nibbles 0 to 7 become the order that Quantized::subtract_zero reads.
__device__ uint32_t interleave_nibbles(uint32_t word) {
  uint32_t result = 0;
#pragma unroll
  for (int column = 0; column < 8; ++column) result |= (word >> 4 * column & 15) << (column / 2 * 4 + column % 2 * 16);
  return result;
}

// The `index`th word of a packed row, from that row in the order of its columns.
template <class Format>
__device__ uint32_t packed_word(const void* row, int index) {
  using Pair = std::conditional_t<Format::kBits == 4, uint8_t, uint16_t>;
  constexpr int kPairs = 4 / sizeof(Pair);
  const int chunk = index / Format::kTileLoads, first = index % Format::kTileLoads * kPairs;
  uint32_t word = 0;
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    const int column = chunk / 4 * MmaTile::kDepth + pair_column<Format>(chunk % 4, first + i);
    word |= uint32_t{static_cast<const Pair*>(row)[column / 2]} << i * 2 * Format::kBits;
  }
  return Format::kBits == 4 ? interleave_nibbles(word) : word;
}

// A block packs one row.
template <class Format>
__global__ void __launch_bounds__(kThreads) pack(PackedMatrix matrix, Upload from) {
  const int64_t source_row = blockIdx.x;
  const int row = from.first_row + blockIdx.x * from.row_step, columns = matrix.columns;
  int exponent;
  if constexpr (Format::kGroup == 0) {
    exponent = normalizing_exponent(from.weight, from.format.dtype, columns, 8);
    half* out = reinterpret_cast<half*>(matrix.weights) + int64_t{row} * matrix.padded_columns;
    for (int i = threadIdx.x; i < columns; i += kThreads) {
      out[i] = __float2half(ldexpf(read_float(from.weight, from.format.dtype, source_row * columns + i), -exponent));
    }
  } else {
    const int groups = columns / from.format.group;
    exponent = normalizing_exponent(from.scales, from.format.dtype, groups, 0);
    char* row_tile = matrix.row_tile(row / MmaTile::kRows);
    for (int index = threadIdx.x; index < groups; index += kThreads) {
      const int64_t group = source_row * groups + index;
      const int tile = index * from.format.group / MmaTile::kDepth;
      const float scale = ldexpf(read_float(from.scales, from.format.dtype, group), -exponent);
      const int zero = from.zeros ? from.zeros[group] : 1 << (Format::kBits - 1);
      auto* terms = reinterpret_cast<uint32_t*>(row_tile + Format::terms_at(matrix, tile));
      terms[row % MmaTile::kRows] =
          from.format.fp8 ? pack_halves(scale * ByteCode::kE4m3Divisor, 0) : pack_halves(scale, -1024.f - zero);
    }
    const int words = columns / 8 * Format::kTileLoads;
    for (int i = threadIdx.x; i < words; i += kThreads) {
      *Format::word_at(matrix, row_tile, row % MmaTile::kRows, i) =
          packed_word<Format>(static_cast<const uint32_t*>(from.weight) + source_row * words, i);
    }
  }
  if (threadIdx.x == 0) {
    matrix.row_terms[row] = {ldexpf(1, exponent), from.bias ? read_float(from.bias, from.bias_dtype, source_row) : 0};
  }
}

int64_t row_bytes(const Tensor& tensor) { return tensor ? tensor.columns * size_of(tensor.dtype) : 0; }

}  // namespace

void pack_rows(Matrix& matrix, const HostMatrix& part, int64_t first_row, int64_t row_step, const Launcher& launcher) {
  const int64_t bytes = row_bytes(part.weight) + row_bytes(part.scales) + row_bytes(part.zeros) + row_bytes(part.bias);
  const int64_t piece = (launcher.scratch_bytes - 4 * pooled_bytes(1)) / bytes;
  require<ModelError>(piece > 0, "a matrix of ", part.shape.columns, " columns is too wide");

  for (int64_t first = 0; first < part.shape.rows; first += piece) {
    const int64_t rows = std::min(piece, part.shape.rows - first);
    char* next = launcher.scratch;
    const auto upload = [&](const Tensor& tensor) -> const uint8_t* {
      if (!tensor) return nullptr;
      const Tensor source = tensor.slice_rows(first, rows);
      const int64_t width = row_bytes(source);
      char* target = std::exchange(next, next + pooled_bytes(rows * width));
      check(source.contiguous()
                ? cudaMemcpyAsync(target, source.data, rows * width, cudaMemcpyHostToDevice, launcher.stream)
                : cudaMemcpy2DAsync(target, width, source.data, source.stride * size_of(source.dtype), width, rows,
                                    cudaMemcpyHostToDevice, launcher.stream),
            "uploading weights");
      return reinterpret_cast<const uint8_t*>(target);
    };
    const Upload from{upload(part.weight),
                      upload(part.scales),
                      upload(part.bias),
                      upload(part.zeros),
                      part.shape.format,
                      part.bias.dtype,
                      static_cast<int>(first_row + first * row_step),
                      static_cast<int>(row_step)};
    with_format(matrix.shape.format, [&](auto format) {
      launcher("pack", pack<decltype(format)>, rows, kThreads, 0, PackedMatrix(matrix), from);
    });
  }
  check(cudaStreamSynchronize(launcher.stream), "packing weights");
}

void load_pack_kernels() {
  for_each_format([](auto format) { load_kernel(pack<decltype(format)>); });
}

}  // namespace turbo::cuda
