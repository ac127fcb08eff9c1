// Attention's two products on tensor cores, for one warp and 16 rows of queries:
//
//   scores [16 rows, 16 keys] += queries [16 rows, 32 dims] . keys [16 keys, 32 dims]^T
//   output [16 rows, 32 dims] += weights [16 rows, 16 keys] . values [16 keys, 32 dims]
//
// Only this file and readers.cuh know which lane holds what. A sum does not care about the order of its terms, so
// dimensions and keys enter each MMA in the order in which wide loads deliver them.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm70.hpp>
#include <cute/arch/mma_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "turbo/backends/cuda/attention/pages.cuh"
#include "turbo/backends/cuda/launch.cuh"

namespace turbo::cuda::attention {

// Volta's four quad pairs form a 2 x 2 grid, so two lanes hold each element of an operand.
inline constexpr int kOperandCopies = TURBO_CUDA_ARCH == 70 ? 2 : 1;

// A lane's share of a slab of queries, keys or values.
struct Slab {
  static constexpr int kParts = 2 * kOperandCopies;
  uint4 part[kParts];
};

// A lane's share of 16 x 16 softmax weights, in fp16.
struct Weights {
  uint4 part[kOperandCopies];
};

// A lane's share of 16 x 16 sums: four columns of two rows. The four lanes that share a row are its quarters.
struct Sums {
  float at[2][4];
};

__device__ inline int lane_id() { return threadIdx.x % kWarp; }

#if TURBO_CUDA_ARCH == 70

// Bit 3 of a lane chooses its quad pair's eight rows, and bit 2 its eight columns.
inline constexpr int kQuarterStride = 2;

__device__ inline int operand_row() { return (lane_id() & 8) + lane_id() / 16 * 4 + lane_id() % 4; }
__device__ inline int row_of(int r) { return (operand_row() & ~2) + 2 * r; }

// The dimension of column c of a quarter, in the output's left or right half of a slab.
__device__ inline int dim_of(int side, int quarter, int c) {
  return quarter / 2 * 16 + c / 2 * 8 + side * 4 + quarter % 2 * 2 + c % 2;
}

// The quarter's own chunk of a row of the output, times `factor`, when the values came from global memory.
__device__ inline Chunk output_chunk(const Sums* slab, int r, float factor) {
  const bool odd = lane_id() & kQuarterStride;
  uint32_t words[4];
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const float* at = slab[side].at[r];
    const uint32_t first = pack_halves(at[0] * factor, at[1] * factor),
                   second = pack_halves(at[2] * factor, at[3] * factor);
    const uint32_t traded = __shfl_xor_sync(kAllLanes, odd ? first : second, kQuarterStride);
    words[2 * side] = odd ? traded : first;
    words[2 * side + 1] = odd ? second : traded;
  }
  return {words[0], words[1], words[2], words[3]};
}

// Puts a chunk in a slab of shared memory, where load_queries wants it.
__device__ inline void store_query(Chunk* slab, int row, int chunk, const Chunk& query) {
  slab[chunk * kSlabRows + row] = query;
}

__device__ inline Slab load_queries(const Chunk* slab) {
  const Chunk* row = slab + operand_row();
  return {{row[0], row[kSlabRows], row[2 * kSlabRows], row[3 * kSlabRows]}};
}

__device__ inline int key_place(int part) { return place_in_slab(lane_id() / 16 * 8 + lane_id() % 8, part); }

// A quad pair takes the four keys whose weights it computed, then its neighbour's four, twice over.
__device__ inline int value_key(int part) { return part / 2 * 8 + (lane_id() % 8 ^ part % 2 * 4); }
__device__ inline int value_place(int part) {
  return place_in_slab(value_key(part), (lane_id() & 4) / 2 + lane_id() / 16);
}

__device__ inline Slab load_shared_values(const Chunk* slab) {
  return {{slab[value_place(0)], slab[value_place(1)], slab[value_place(2)], slab[value_place(3)]}};
}

// Keys from `written` on get zeros. The result goes through arrange_values, once it is needed.
__device__ inline Slab load_global_values(const Chunk* slab, int written) {
  Slab values = {};
#pragma unroll
  for (int part = 0; part < Slab::kParts; ++part) {
    if (value_key(part) < written) values.part[part] = __ldcs(slab + value_place(part));
  }
  return values;
}

__device__ inline Slab arrange_values(const Slab& loaded) { return loaded; }

// An operand has one row in each lane, where a sum has two.
__device__ inline Weights to_weights(const Sums& sums) {
  const bool second = lane_id() & 2;
  Weights weights;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const uint32_t row0 = pack_halves(sums.at[0][2 * i], sums.at[0][2 * i + 1]);
    const uint32_t row1 = pack_halves(sums.at[1][2 * i], sums.at[1][2 * i + 1]);
    const uint32_t traded = __shfl_xor_sync(kAllLanes, second ? row0 : row1, 2);
    const uint32_t low = second ? traded : row0, high = second ? row1 : traded;
    weights.part[i] = {low, high, __shfl_xor_sync(kAllLanes, low, 4), __shfl_xor_sync(kAllLanes, high, 4)};
  }
  return weights;
}

template <class Atom>
__device__ void mma(Sums& sums, uint32_t a0, uint32_t a1, uint32_t b0, uint32_t b1) {
  auto& [p, q] = sums.at;
  Atom::fma(p[0], p[1], q[0], q[1], p[2], p[3], q[2], q[3], a0, a1, b0, b1,  //
            p[0], p[1], q[0], q[1], p[2], p[3], q[2], q[3]);
}

__device__ inline void add_scores(Sums& scores, const Slab& queries, const Slab& keys) {
  using Atom = cute::SM70_8x8x4_F32F16F16F32_TN;
#pragma unroll
  for (int part = 0; part < Slab::kParts; ++part) {
    const uint4 a = queries.part[part], b = keys.part[part];
    mma<Atom>(scores, a.x, a.y, b.x, b.y);
    mma<Atom>(scores, a.z, a.w, b.z, b.w);
  }
}

__device__ inline void add_values(Sums* output, const Weights& weights, const Slab& values) {
  using Atom = cute::SM70_8x8x4_F32F16F16F32_TT;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const uint4 a = weights.part[i], own = values.part[2 * i], neighbours = values.part[2 * i + 1];
    mma<Atom>(output[0], a.x, a.y, own.x, own.y);
    mma<Atom>(output[1], a.x, a.y, own.z, own.w);
    mma<Atom>(output[0], a.z, a.w, neighbours.x, neighbours.y);
    mma<Atom>(output[1], a.z, a.w, neighbours.z, neighbours.w);
  }
}

#else

inline constexpr int kQuarterStride = 1;

__device__ inline int row_of(int r) { return lane_id() / 4 + 8 * r; }

// The dimension of column c of a quarter, in the output's left or right half of a slab, when the values came from
// shared memory.
__device__ inline int dim_of(int side, int quarter, int c) { return side * 16 + c / 2 * 8 + quarter * 2 + c % 2; }

// The quarter's own chunk of a row of the output, times `factor`, when the values came from global memory.
__device__ inline Chunk output_chunk(const Sums* slab, int r, float factor) {
  const auto word = [&](int side, int c) {
    return pack_halves(slab[side].at[r][c] * factor, slab[side].at[r][c + 2] * factor);
  };
  return {word(0, 0), word(1, 0), word(0, 1), word(1, 1)};
}

// Puts a chunk in a slab of shared memory, where load_queries wants it: the words of rows 8 apart alternate.
__device__ inline void store_query(Chunk* slab, unsigned row, unsigned chunk, const Chunk& query) {
  uint32_t* words = reinterpret_cast<uint32_t*>(slab + row % 8 * kRowChunks + chunk) + row / 8;
  words[0] = query.x, words[2] = query.y, words[4 * kWarp] = query.z, words[4 * kWarp + 2] = query.w;
}

__device__ inline Slab load_queries(const Chunk* slab) { return {{slab[lane_id()], slab[lane_id() + 32]}}; }

__device__ inline int key_place(int part) { return place_in_slab(lane_id() / 4, lane_id() % 4) + part * 32; }

__device__ inline Slab load_shared_values(const Chunk* slab) {
  Slab values;
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const Chunk* row = slab + place_in_slab(lane_id() % 16, side * 2 + lane_id() / 16);
    uint4& b = values.part[side];
    cute::SM75_U16x8_LDSM_T::copy(*reinterpret_cast<const cute::uint128_t*>(row), b.x, b.y, b.z, b.w);
  }
  return values;
}

// Keys from `written` on get zeros. The result goes through arrange_values, once it is needed.
__device__ inline Slab load_global_values(const Chunk* slab, int written) {
  const int first_key = lane_id() % 4 * 2, piece = lane_id() / 4;
  const uint2* first = reinterpret_cast<const uint2*>(slab + place_in_slab(first_key, piece / 2)) + piece % 2;
  const auto load = [&](int step) {
    return first_key + step < written ? __ldcs(first + step * 2 * kRowChunks) : uint2{};
  };
  const uint2 a = load(0), b = load(1), c = load(8), d = load(9);
  return {{{a.x, a.y, b.x, b.y}, {c.x, c.y, d.x, d.y}}};
}

// Global memory has no ldmatrix, so a lane has loaded four dimensions of four keys, and transposes them itself.
__device__ inline Slab arrange_values(const Slab& loaded) {
  const auto lows = [](uint32_t a, uint32_t b) { return __byte_perm(a, b, 0x5410); };
  const auto highs = [](uint32_t a, uint32_t b) { return __byte_perm(a, b, 0x7632); };
  const auto& [p, q] = loaded.part;
  return {{{lows(p.x, p.z), lows(q.x, q.z), highs(p.x, p.z), highs(q.x, q.z)},
           {lows(p.y, p.w), lows(q.y, q.w), highs(p.y, p.w), highs(q.y, q.w)}}};
}

__device__ inline Weights to_weights(const Sums& sums) {
  const auto& [p, q] = sums.at;
  return {{{pack_halves(p[0], p[1]), pack_halves(q[0], q[1]), pack_halves(p[2], p[3]), pack_halves(q[2], q[3])}}};
}

// m16n8k16, onto the left or the right eight columns.
__device__ inline void mma(Sums& sums, int eight, const uint4& a, uint32_t b0, uint32_t b1) {
  float *p = sums.at[0] + 2 * eight, *q = sums.at[1] + 2 * eight;
#if TURBO_CUDA_ARCH == 75
  using Atom = cute::SM75_16x8x8_F32F16F16F32_TN;
  Atom::fma(p[0], p[1], q[0], q[1], a.x, a.y, b0, p[0], p[1], q[0], q[1]);
  Atom::fma(p[0], p[1], q[0], q[1], a.z, a.w, b1, p[0], p[1], q[0], q[1]);
#else
  using Atom = cute::SM80_16x8x16_F32F16F16F32_TN;
  Atom::fma(p[0], p[1], q[0], q[1], a.x, a.y, a.z, a.w, b0, b1, p[0], p[1], q[0], q[1]);
#endif
}

__device__ inline void add_scores(Sums& scores, const Slab& queries, const Slab& keys) {
  mma(scores, 0, queries.part[0], keys.part[0].x, keys.part[0].y);
  mma(scores, 1, queries.part[0], keys.part[1].x, keys.part[1].y);
  mma(scores, 0, queries.part[1], keys.part[0].z, keys.part[0].w);
  mma(scores, 1, queries.part[1], keys.part[1].z, keys.part[1].w);
}

__device__ inline void add_values(Sums* output, const Weights& weights, const Slab& values) {
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const uint4 b = values.part[side];
    mma(output[side], 0, weights.part[0], b.x, b.y);
    mma(output[side], 1, weights.part[0], b.z, b.w);
  }
}

#endif

__device__ inline int quarter_id() { return lane_id() / kQuarterStride % 4; }

// The key of this lane's column c of the scores.
__device__ inline int key_of(int c) { return c / 2 * 8 + quarter_id() * 2 + c % 2; }

template <class Combine>
__device__ float reduce_row(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(kAllLanes, value, kQuarterStride));
  return combine(value, __shfl_xor_sync(kAllLanes, value, 2 * kQuarterStride));
}

__device__ inline Slab load_shared_keys(const Chunk* slab) {
  Slab keys;
#pragma unroll
  for (int part = 0; part < Slab::kParts; ++part) keys.part[part] = slab[key_place(part)];
  return keys;
}

__device__ inline Slab load_global_keys(const Chunk* slab) {
  Slab keys;
#pragma unroll
  for (int part = 0; part < Slab::kParts; ++part) keys.part[part] = __ldcs(slab + key_place(part));
  return keys;
}

}  // namespace turbo::cuda::attention
