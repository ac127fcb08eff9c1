// One warp's product of a 32 x 32 tile A and an 8 x 32 tile B, as sum[row][column] += A[row] . B[column].
//
// Both operands come in chunks: 8 consecutive halves of one row, in a uint4. A dot product does not care about the
// order of its terms, so any lane may hold any chunk as long as A and B agree, and fragments can be filled by plain
// 16-byte loads. That is what lets one loop serve Volta, which has no ldmatrix, and the cards after it.
#pragma once

#include <cute/arch/mma_sm70.hpp>
#include <cute/arch/mma_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "turbo/backends/cuda/launch.cuh"

namespace turbo::cuda {

struct MmaTile {
  static constexpr int kRows = 32, kColumns = 8, kDepth = 32;
  static constexpr int kAChunks = 4, kSums = 8;  // in each lane
  using Sums = float[kSums];

#if TURBO_CUDA_ARCH == 70
  // m8n8k4 is four products at once. Each takes 8 rows, and a lane holds the whole of one row and one column.
  static constexpr int kARows = 1, kBChunks = 4;
  __device__ static int a_row(int lane, int) { return (lane & 12) * 2 + b_column(lane); }
  __device__ static int a_chunk(int, int i) { return i; }
  __device__ static int b_column(int lane) { return (lane & 3) + lane / 16 * 4; }
  __device__ static int b_chunk(int, int i) { return i; }
  __device__ static int b_share(int lane) { return lane / 4 % 4; }
  __device__ static int b_source(int lane, int i) { return (lane & ~12) + 4 * i; }
  __device__ static int sum_row(int lane, int i) { return (lane & 12) * 2 + lane / 16 * 4 + (lane & 1) + (i & 2); }
  __device__ static int sum_column(int lane, int i) { return (i & 5) + (lane & 2); }

  // Given a value for each row that this lane holds of A, the one for the row of its sum i.
  __device__ static float at_sum_row(const float (&values)[kARows], int lane, int i) {
    return __shfl_sync(kAllLanes, values[0], (lane & ~2) | (i & 2));
  }

  __device__ static void multiply(Sums& s, const uint4 (&a)[kAChunks], const uint4 (&b)[kBChunks]) {
    const auto step = [&](uint32_t a0, uint32_t a1, uint32_t b0, uint32_t b1) {
      cute::SM70_8x8x4_F32F16F16F32_TN::fma(s[0], s[1], s[2], s[3], s[4], s[5], s[6], s[7], a0, a1, b0, b1,  //
                                            s[0], s[1], s[2], s[3], s[4], s[5], s[6], s[7]);
    };
#pragma unroll
    for (int i = 0; i < kAChunks; ++i) {
      step(a[i].x, a[i].y, b[i].x, b[i].y);
      step(a[i].z, a[i].w, b[i].z, b[i].w);
    }
  }
#else
  // Two m16n8 products. A lane holds one chunk of each of four rows, and the same chunk of one column.
  static constexpr int kARows = 4, kBChunks = 1;
  __device__ static int a_row(int lane, int i) { return lane / 4 + 8 * i; }
  __device__ static int a_chunk(int lane, int) { return lane % 4; }
  __device__ static int b_column(int lane) { return lane / 4; }
  __device__ static int b_chunk(int lane, int) { return lane % 4; }
  __device__ static int b_share(int lane) { return lane % 4; }
  __device__ static int b_source(int lane, int) { return lane; }
  __device__ static int sum_row(int lane, int i) { return lane / 4 + 8 * (i / 2); }
  __device__ static int sum_column(int lane, int i) { return lane % 4 * 2 + i % 2; }

  __device__ static float at_sum_row(const float (&values)[kARows], int, int i) { return values[i / 2]; }

  __device__ static void multiply(Sums& s, const uint4 (&a)[kAChunks], const uint4 (&b)[kBChunks]) {
    m16n8k16(s, a[0].x, a[1].x, a[0].y, a[1].y, b[0].x, b[0].y);
    m16n8k16(s + 4, a[2].x, a[3].x, a[2].y, a[3].y, b[0].x, b[0].y);
    m16n8k16(s, a[0].z, a[1].z, a[0].w, a[1].w, b[0].z, b[0].w);
    m16n8k16(s + 4, a[2].z, a[3].z, a[2].w, a[3].w, b[0].z, b[0].w);
  }

  __device__ static void m16n8k16(float* s, uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0,
                                  uint32_t b1) {
#if TURBO_CUDA_ARCH == 75
    cute::SM75_16x8x8_F32F16F16F32_TN::fma(s[0], s[1], s[2], s[3], a0, a1, b0, s[0], s[1], s[2], s[3]);
    cute::SM75_16x8x8_F32F16F16F32_TN::fma(s[0], s[1], s[2], s[3], a2, a3, b1, s[0], s[1], s[2], s[3]);
#else
    cute::SM80_16x8x16_F32F16F16F32_TN::fma(s[0], s[1], s[2], s[3], a0, a1, a2, a3, b0, b1, s[0], s[1], s[2], s[3]);
#endif
  }
#endif

  // B has 32 chunks. If each lane fetches chunk b_share of its column, lane b_source has the one that it needs as b[i].
  __device__ static void exchange(uint4 share, int lane, uint4 (&b)[kBChunks]) {
#pragma unroll
    for (int i = 0; i < kBChunks; ++i) {
      const auto fetch = [&](uint32_t word) { return __shfl_sync(kAllLanes, word, b_source(lane, i)); };
      b[i] = kBChunks == 1 ? share : uint4{fetch(share.x), fetch(share.y), fetch(share.z), fetch(share.w)};
    }
  }
};

}  // namespace turbo::cuda
