// How a warp reads each format of CudaMatrixLayout into A fragments.
//
// Weights and scales are stored divided by a power of two for each row, which the epilogue puts back. So a bf16 or
// fp32 checkpoint neither overflows nor underflows in fp16.
#pragma once

#include "turbo/backends/cuda/mma.cuh"
#include "turbo/ops/cuda_layout.h"

namespace turbo::cuda {

struct PackedMatrix {
  explicit PackedMatrix(const Matrix& matrix) : PackedMatrix(matrix, CudaMatrixLayout(matrix.shape)) {}
  PackedMatrix(const Matrix& matrix, const CudaMatrixLayout& layout)
      : row_terms(matrix.storage->as<float2>()),
        weights(matrix.storage->as<char>() + layout.weights_offset()),
        tile_bytes(layout.tile_bytes),
        rows(static_cast<int>(matrix.shape.rows)),
        columns(static_cast<int>(matrix.shape.columns)),
        padded_rows(static_cast<int>(layout.rows)),
        padded_columns(static_cast<int>(layout.columns)) {}

  // Past the last tile, the last one again: its results are dropped.
  __device__ char* row_tile(int index) const {
    return weights + min(index, padded_rows / MmaTile::kRows - 1) * tile_bytes;
  }

  float2* row_terms;  // [padded_rows] (scale, bias)
  char* weights;
  int64_t tile_bytes;
  int rows, columns, padded_rows, padded_columns;
};

// For weights, which are read once: this leaves the L1 cache to the activations.
__device__ inline uint4 load_once(const void* address) {
  uint4 v;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address));
  return v;
}

// A format's Strip is what a lane holds of `Tiles` tiles that lie side by side in 32 rows.
// unpack<Scaled> gives one tile's fragment: true weights, or else integers whose sums still need `scales`.
struct Dense {
  static constexpr int kBits = 16, kGroup = 0;

  template <int Tiles>
  struct Strip {
    uint4 chunks[Tiles][MmaTile::kAChunks];

    __device__ void load(const PackedMatrix& matrix, const char* row_tile, int strip, int lane) {
#pragma unroll
      for (int tile = 0; tile < Tiles; ++tile) {
#pragma unroll
        for (int i = 0; i < MmaTile::kAChunks; ++i) {
          const int chunk = MmaTile::a_row(lane, i) * (matrix.padded_columns / 8) + MmaTile::a_chunk(lane, i);
          const uint4* address = reinterpret_cast<const uint4*>(row_tile) + chunk + (strip * Tiles + tile) * 4;
          // On Volta a lane's next load takes the other half of the same sector, so it must stay in L1.
          chunks[tile][i] = kArch == 70 ? __ldg(address) : load_once(address);
        }
      }
    }

    template <bool Scaled>
    __device__ void unpack(int tile, uint4 (&a)[MmaTile::kAChunks]) const {
#pragma unroll
      for (int i = 0; i < MmaTile::kAChunks; ++i) a[i] = chunks[tile][i];
    }
  };
};

template <int Bits, int Group>
struct Quantized {
  static constexpr int kBits = Bits, kGroup = Group;
  static constexpr int kRecordTiles = CudaMatrixLayout::kRecordColumns / MmaTile::kDepth;
  static constexpr int kRecordBytes = CudaMatrixLayout::record_bytes(Bits, Group);
  static constexpr int kTileLoads = Bits / 4;  // 16-byte loads a lane
  static constexpr int kTileBytes = kTileLoads * kWarp * 16;
  static constexpr int kGroupTiles = Group / MmaTile::kDepth;

  // Offsets within a row tile, of a tile's integers and of its group's terms.
  __device__ static int integers_at(int tile) {
    return tile / kRecordTiles * kRecordBytes + tile % kRecordTiles * kTileBytes;
  }
  __device__ static int terms_at(int tile) {
    return tile / kRecordTiles * kRecordBytes + kRecordTiles * kTileBytes +
           tile % kRecordTiles / kGroupTiles * MmaTile::kRows * 4;
  }
  // A lane's rows are next to one another among a group's terms.
  __device__ static int term_index(int row) { return MmaTile::kARows == 1 ? row : row % 8 * 4 + row / 8; }

  // Where a row's `index`th word of integers lies: the inverse of MmaTile's a_row and a_chunk.
  __device__ static uint32_t* word_at(char* row_tile, int row, int index) {
    const int tile = index / (4 * kTileLoads), chunk = index / kTileLoads % 4;
    const int lane = MmaTile::kARows == 1 ? row % 4 + row / 8 * 4 + (row & 4) * 4 : row % 8 * 4 + chunk;
    const int word = (MmaTile::kARows == 1 ? chunk : row / 8) * kTileLoads + index % kTileLoads;
    return reinterpret_cast<uint32_t*>(row_tile + integers_at(tile)) + (word / 4 * kWarp + lane) * 4 + word % 4;
  }

  // An integer in the low bits of fp16's 1024 is 1024 + itself, so a mask and a subtraction convert two at once.
  // Nibble p and nibble p + 4 of a word are columns 2p and 2p + 1.
  __device__ static uint4 subtract_zero(const uint32_t* words, half2 offset) {
    constexpr uint32_t k1024 = 0x64006400;
    const auto low = [&](uint32_t bits) { return as_bits(__hadd2(as_half2(bits), offset)); };
    if constexpr (Bits == 8) {
      return {low(__byte_perm(words[0], k1024, 0x5150)), low(__byte_perm(words[0], k1024, 0x5352)),
              low(__byte_perm(words[1], k1024, 0x5150)), low(__byte_perm(words[1], k1024, 0x5352))};
    } else {
      const auto mask = [&](uint32_t word, uint32_t nibbles) {
        uint32_t bits;  // (word & nibbles) | k1024, which the compiler would make two instructions
        asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(bits) : "r"(word), "r"(nibbles), "r"(k1024));
        return bits;
      };
      // A nibble left in place is 1024 + 16 times itself.
      const half2 sixteenth = __float2half2_rn(1.f / 16), high_offset = __hadd2(offset, __float2half2_rn(1024 - 64));
      const auto high = [&](uint32_t bits) { return as_bits(__hfma2(as_half2(bits), sixteenth, high_offset)); };
      const uint32_t word = words[0];
      return {low(mask(word, 0x000f000f)), high(mask(word, 0x00f000f0)), low(mask(word >> 8, 0x000f000f)),
              high(mask(word >> 8, 0x00f000f0))};
    }
  }

  template <int Tiles>
  struct Strip {
    static_assert(kRecordTiles % Tiles == 0);
    uint32_t words[Tiles][MmaTile::kAChunks * kTileLoads];
    uint32_t terms[ceil_div(Tiles, kGroupTiles)][MmaTile::kARows];

    __device__ void load(const PackedMatrix&, const char* row_tile, int strip, int lane) {
      const char* integers = row_tile + integers_at(strip * Tiles) + lane * 16;
#pragma unroll
      for (int i = 0; i < Tiles * kTileLoads; ++i) {
        spread(load_once(integers + i * kWarp * 16), &words[i / kTileLoads][i % kTileLoads * 4]);
      }
      const char* own = row_tile + terms_at(strip * Tiles) + term_index(MmaTile::a_row(lane, 0)) * 4;
#pragma unroll
      for (int group = 0; group < ceil_div(Tiles, kGroupTiles); ++group) {
        const char* address = own + group * MmaTile::kRows * 4;
        if constexpr (MmaTile::kARows == 1) {
          terms[group][0] = __ldg(reinterpret_cast<const uint32_t*>(address));
        } else {
          spread(load_once(address), terms[group]);
        }
      }
    }

    template <bool Scaled>
    __device__ void unpack(int tile, uint4 (&a)[MmaTile::kAChunks]) const {
#pragma unroll
      for (int i = 0; i < MmaTile::kAChunks; ++i) {
        const half2 term = as_half2(terms[tile / kGroupTiles][i % MmaTile::kARows]);
        a[i] = subtract_zero(&words[tile][i * kTileLoads], __high2half2(term));
        if constexpr (Scaled) {
          const auto scale = [&](uint32_t pair) { return as_bits(__hmul2(as_half2(pair), __low2half2(term))); };
          a[i] = {scale(a[i].x), scale(a[i].y), scale(a[i].z), scale(a[i].w)};
        }
      }
    }

    __device__ void scales(int tile, float (&values)[MmaTile::kARows]) const {
#pragma unroll
      for (int i = 0; i < MmaTile::kARows; ++i) values[i] = __low2float(as_half2(terms[tile / kGroupTiles][i]));
    }

    __device__ static void spread(uint4 v, uint32_t* to) { to[0] = v.x, to[1] = v.y, to[2] = v.z, to[3] = v.w; }
  };
};

// Calls `visit` with the format that holds such a matrix.
template <class Visit>
auto with_format(const MatrixFormat& format, Visit visit) {
  if (format.bits == 0) return visit(Dense{});
  if (format.bits == 8) return visit(Quantized<8, 32>{});
  if (format.group == 32) return visit(Quantized<4, 32>{});
  if (format.group == 64) return visit(Quantized<4, 64>{});
  return visit(Quantized<4, 128>{});
}

template <class Visit>
void for_each_format(Visit visit) {
  visit(Dense{}), visit(Quantized<8, 32>{});
  visit(Quantized<4, 32>{}), visit(Quantized<4, 64>{}), visit(Quantized<4, 128>{});
}

}  // namespace turbo::cuda
