// How a warp reads each format of CudaMatrixLayout into A fragments.
//
// Weights and scales are stored divided by a power of two for each row, which the epilogue puts back. So a bf16 or
// fp32 checkpoint neither overflows nor underflows in fp16.
#pragma once

#include "turbo/backends/cuda/mma.cuh"
#include "turbo/ops/cuda_layout.h"

namespace turbo::cuda {

// How two bytes, each sign-extended to 16 bits, become two halves: (bits << shift & mask) | exponent.
// It is data, not a template's argument, so that integers and FP8 share their kernels.
struct ByteCode {
  uint32_t shift, mask, exponent;

  // In the low bits of fp16's 1024, a byte is 1024 + itself.
  static constexpr ByteCode integer() { return {0, 0x00ff00ff, 0x64006400}; }
  // With a 0 between its sign and its exponent, an e4m3 number is the fp16 of itself / 256, subnormals included.
  static constexpr ByteCode e4m3() { return {7, 0xbf80bf80, 0}; }
  static constexpr float kE4m3Divisor = 256;

  // Bytes First and First + 1 of a word.
  template <int First>
  __device__ uint32_t halves(uint32_t word) const {
    uint32_t bits;  // __byte_perm ignores the selector's bit that copies a sign
    asm("prmt.b32 %0, %1, %1, %2;" : "=r"(bits) : "r"(word), "n"(0x9180 + First * 0x1111));
    return (bits << shift & mask) | exponent;
  }
};

struct PackedMatrix {
  explicit PackedMatrix(const Matrix& matrix) : PackedMatrix(matrix, CudaMatrixLayout(matrix.shape)) {}
  PackedMatrix(const Matrix& matrix, const CudaMatrixLayout& layout)
      : row_terms(matrix.storage->as<float2>()),
        weights(matrix.storage->as<char>() + layout.weights_offset()),
        tile_bytes(layout.tile_bytes),
        rows(static_cast<int>(matrix.shape.rows)),
        columns(static_cast<int>(matrix.shape.columns)),
        padded_rows(static_cast<int>(layout.rows)),
        padded_columns(static_cast<int>(layout.columns)),
        record_bytes(CudaMatrixLayout::record_bytes(matrix.shape.format.bits, layout.group)),
        group_shift(layout.group / 64),
        code(matrix.shape.format.fp8 ? ByteCode::e4m3() : ByteCode::integer()) {}

  // Past the last tile, the last one again: its results are dropped.
  __device__ char* row_tile(int index) const {
    return weights + min(index, padded_rows / MmaTile::kRows - 1) * tile_bytes;
  }

  float2* row_terms;  // [padded_rows] (scale, bias)
  char* weights;
  int64_t tile_bytes;
  int rows, columns, padded_rows, padded_columns;
  // What the 8-bit kernels do not know at compile time.
  int record_bytes;
  int group_shift;  // a group is 2^group_shift tiles
  ByteCode code;
};

// The row of a tile that a lane holds as a[i]. Any will do for the MMA, so after Volta a lane takes four neighbours,
// whose sums it can then store at once.
__device__ inline int weight_row(int lane, int i) { return kArch == 70 ? MmaTile::a_row(lane, i) : lane / 4 * 4 + i; }

// In the form of `createpolicy`: lines that the L2 cache gives up before others, and those that it treats as usual.
inline constexpr uint64_t kEvictFirst = 0x12f0000000000000, kEvictNormal = 0x1000000000000000;

// Where a strip is loaded from. Weights are read once, so this leaves the caches to the activations.
struct FromGlobal {
  __device__ static uint4 load(const void* address) {
    uint4 v;
#if TURBO_CUDA_ARCH == 90
    asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(address), "l"(kEvictFirst));
#else
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(address));
#endif
    return v;
  }
};

struct FromShared {
  __device__ static uint4 load(const void* address) { return *static_cast<const uint4*>(address); }
};

// A format's Strip is what a lane holds of `Tiles` tiles that lie side by side in 32 rows.
// unpack<Scaled> gives one tile's fragment: true weights, or else numbers whose sums still need `scales`.
struct Dense {
  static constexpr int kBits = 16, kGroup = 0;
  static constexpr bool kSpreadPairs = false;

  template <int Tiles>
  struct Strip {
    uint4 chunks[Tiles][MmaTile::kAChunks];

    __device__ void load(const PackedMatrix& matrix, const char* row_tile, int strip, int lane) {
#pragma unroll
      for (int tile = 0; tile < Tiles; ++tile) {
#pragma unroll
        for (int i = 0; i < MmaTile::kAChunks; ++i) {
          const int chunk = weight_row(lane, i) * (matrix.padded_columns / 8) + MmaTile::a_chunk(lane, i);
          const uint4* address = reinterpret_cast<const uint4*>(row_tile) + chunk + (strip * Tiles + tile) * 4;
          // On Volta a lane's next load takes the other half of the same sector, so it must stay in L1.
          chunks[tile][i] = kArch == 70 ? __ldg(address) : FromGlobal::load(address);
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
  static constexpr bool kSpreadPairs = kArch == 90;
  static constexpr int kRecordTiles = CudaMatrixLayout::kRecordColumns / MmaTile::kDepth;
  static constexpr int kRecordBytes = CudaMatrixLayout::record_bytes(Bits, Group);
  static constexpr int kTileLoads = Bits / 4;  // 16-byte loads a lane
  static constexpr int kTileBytes = kTileLoads * kWarp * 16;
  static constexpr int kGroupTiles = Group / MmaTile::kDepth;

  // Offsets within a row tile, of a tile's integers and of its group's terms.
  __device__ static int integers_at(const PackedMatrix& matrix, int tile) {
    return record_at(matrix, tile) + tile % kRecordTiles * kTileBytes;
  }
  __device__ static int terms_at(const PackedMatrix& matrix, int tile) {
    return record_at(matrix, tile) + kRecordTiles * kTileBytes + terms_after(matrix, tile % kRecordTiles);
  }
  __device__ static int record_at(const PackedMatrix& matrix, int tile) {
    return tile / kRecordTiles * (Bits == 8 ? matrix.record_bytes : kRecordBytes);
  }
  // How far the terms lie beyond those of the tile that starts their record or strip.
  __device__ static int terms_after(const PackedMatrix& matrix, int tiles) {
    return (Bits == 8 ? tiles >> matrix.group_shift : tiles / kGroupTiles) * MmaTile::kRows * 4;
  }

  // Where a row's `index`th word of integers lies: the inverse of weight_row and MmaTile::a_chunk.
  __device__ static uint32_t* word_at(const PackedMatrix& matrix, char* row_tile, int row, int index) {
    const int tile = index / (4 * kTileLoads), chunk = index / kTileLoads % 4;
    const int lane = MmaTile::kARows == 1 ? row % 4 + row / 8 * 4 + (row & 4) * 4 : row / 4 * 4 + chunk;
    const int word = (MmaTile::kARows == 1 ? chunk : row % 4) * kTileLoads + index % kTileLoads;
    return reinterpret_cast<uint32_t*>(row_tile + integers_at(matrix, tile)) + (word / 4 * kWarp + lane) * 4 + word % 4;
  }

  // An integer in the low bits of fp16's 1024 is 1024 + itself, so a mask and a subtraction convert two at once.
  // Nibble p and nibble p + 4 of a word are pair p.
  __device__ static uint4 subtract_zero(const uint32_t* words, half2 offset, const ByteCode& code) {
    const auto low = [&](uint32_t bits) { return as_bits(__hadd2(as_half2(bits), offset)); };
    if constexpr (Bits == 8) {
      return {low(code.halves<0>(words[0])), low(code.halves<2>(words[0])), low(code.halves<0>(words[1])),
              low(code.halves<2>(words[1]))};
    } else {
      constexpr uint32_t k1024 = 0x64006400;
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
    ByteCode code;

    template <class From = FromGlobal>
    __device__ void load(const PackedMatrix& matrix, const char* row_tile, int strip, int lane) {
      code = matrix.code;
      const char* integers = row_tile + integers_at(matrix, strip * Tiles) + lane * 16;
#pragma unroll
      for (int i = 0; i < Tiles * kTileLoads; ++i) {
        spread(From::load(integers + i * kWarp * 16), &words[i / kTileLoads][i % kTileLoads * 4]);
      }
      const char* own = row_tile + terms_at(matrix, strip * Tiles) + weight_row(lane, 0) * 4;
#pragma unroll
      for (int group = 0; group < ceil_div(Tiles, kGroupTiles); ++group) {
        const char* address = own + terms_after(matrix, group * kGroupTiles);
        if constexpr (MmaTile::kARows == 1) {
          terms[group][0] = __ldg(reinterpret_cast<const uint32_t*>(address));
        } else {
          spread(From::load(address), terms[group]);
        }
      }
    }

    template <bool Scaled>
    __device__ void unpack(int tile, uint4 (&a)[MmaTile::kAChunks]) const {
#pragma unroll
      for (int i = 0; i < MmaTile::kAChunks; ++i) {
        const half2 term = as_half2(terms[tile / kGroupTiles][i % MmaTile::kARows]);
        a[i] = subtract_zero(&words[tile][i * kTileLoads], __high2half2(term), code);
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

// The column of a tile at which one of a chunk's four pairs starts. wgmma reads x by itself, in the order of its
// columns, so a format that it multiplies spreads a chunk as it spreads a lane's share of x: over every fourth pair.
template <class Format>
__device__ int pair_column(int chunk, int pair) {
  return Format::kSpreadPairs ? 8 * pair + 2 * chunk : 8 * chunk + 2 * pair;
}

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
