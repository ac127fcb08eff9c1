// The two ways in which the tiled loop multiplies a strip of weights in registers by activations in shared memory.
//
// A core has `multiply`, and a `Copy` that carries a warp's `Count` fragments of x from global to shared memory behind
// other work: `start` with each lane's chunk, and `finish` before the barrier.
#pragma once

#include <cuda_pipeline_primitives.h>

#include <utility>
#if TURBO_CUDA_ARCH == 90
#include <cute/arch/mma_sm90_gmma.hpp>
#endif

#include "turbo/backends/cuda/mma.cuh"

namespace turbo::cuda {

// Each warp by itself. A fragment holds each lane's chunk in turn.
struct WarpCore {
  static constexpr const char* kName = "tiled";

  template <int Count>
  struct Copy {
#if TURBO_CUDA_ARCH >= 80
    __device__ void start(int, uint4* fragment, const uint4* chunk, int lane) {
      __pipeline_memcpy_async(fragment + lane, chunk, sizeof(uint4));
    }
    __device__ void finish(uint4*, int, int) {
      __pipeline_commit();
      __pipeline_wait_prior(0);
    }
#else
    uint4 held[Count];
    __device__ void start(int i, uint4*, const uint4* chunk, int) { held[i] = __ldg(chunk); }
    __device__ void finish(uint4* first_fragment, int stride, int lane) {
#pragma unroll
      for (int i = 0; i < Count; ++i) first_fragment[i * stride + lane] = held[i];
    }
#endif
  };

  template <int StripTiles, int TokenTiles, class Strip>
  __device__ static void multiply(const Strip& weights, const uint4* x, int lane, MmaTile::Sums (&sums)[TokenTiles]) {
#pragma unroll
    for (int tile = 0; tile < StripTiles; ++tile) {
      uint4 a[MmaTile::kAChunks], b[MmaTile::kBChunks];
      weights.template unpack<true>(tile, a);
#pragma unroll
      for (int t = 0; t < TokenTiles; ++t) {
        const uint4* fragment = x + (tile * TokenTiles + t) * kWarp;
#pragma unroll
        for (int i = 0; i < MmaTile::kBChunks; ++i) b[i] = fragment[MmaTile::b_source(lane, i)];
        MmaTile::multiply(sums[t], a, b);
      }
    }
  }
};

#if TURBO_CUDA_ARCH == 90
// Four warps at once, through wgmma: it reads x itself, and runs while the next tile is dequantised. On Hopper, the
// warps' own MMAs reach only three fifths of the tensor cores' rate. A and the sums are laid out as for those.
// A fragment is four of wgmma's 8 x 8 core matrices, of which the nth holds word n of each lane's chunk.
struct WarpgroupCore {
  static constexpr const char* kName = "warpgroup";

  template <int Count>
  struct Copy {
    uint4 held[Count];
    __device__ void start(int i, uint4*, const uint4* chunk, int) { held[i] = __ldg(chunk); }
    __device__ void finish(uint4* first_fragment, int stride, int lane) {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        uint32_t* words = reinterpret_cast<uint32_t*>(first_fragment + i * stride) + lane;
        words[0] = held[i].x, words[kWarp] = held[i].y, words[2 * kWarp] = held[i].z, words[3 * kWarp] = held[i].w;
      }
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
  };

  template <int StripTiles, int TokenTiles, class Strip>
  __device__ static void multiply(const Strip& weights, const uint4* x, int, MmaTile::Sums (&sums)[TokenTiles]) {
    // A descriptor counts in 16 bytes: the address, the step to the next 8 columns, and that to the next 8 tokens.
    const uint64_t first = __cvta_generic_to_shared(x) / 16 % (1 << 14) | uint64_t{8} << 16 | uint64_t{kWarp} << 32;
    constexpr auto kHalf = std::make_index_sequence<TokenTiles * 4>();
    pin(sums);
#pragma unroll
    for (int tile = 0; tile < StripTiles; ++tile) {
      uint4 a[MmaTile::kAChunks];
      weights.template unpack<true>(tile, a);
#pragma unroll
      for (uint4& chunk : a) asm volatile("" : "+r"(chunk.x), "+r"(chunk.y), "+r"(chunk.z), "+r"(chunk.w)::"memory");
      const uint64_t b = first + tile * TokenTiles * kWarp;
      cute::warpgroup_arrive();
      m64k16<0>(sums, a[0].x, a[1].x, a[0].y, a[1].y, b, kHalf);
      m64k16<4>(sums, a[2].x, a[3].x, a[2].y, a[3].y, b, kHalf);
      m64k16<0>(sums, a[0].z, a[1].z, a[0].w, a[1].w, b + 16, kHalf);
      m64k16<4>(sums, a[2].z, a[3].z, a[2].w, a[3].w, b + 16, kHalf);
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
    }
    cute::warpgroup_wait<0>();
    pin(sums);
  }

 private:
  // Keeps the compiler from moving a use of the sums to where a wgmma may still be writing them.
  template <int TokenTiles>
  __device__ static void pin(MmaTile::Sums (&sums)[TokenTiles]) {
#pragma unroll
    for (int i = 0; i < TokenTiles * MmaTile::kSums; ++i) {
      cute::warpgroup_fence_operand(sums[i / MmaTile::kSums][i % MmaTile::kSums]);
    }
  }

  template <int First, int TokenTiles, size_t... I>
  __device__ static void m64k16(MmaTile::Sums (&sums)[TokenTiles], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3,
                                uint64_t b, std::index_sequence<I...>) {
    namespace gmma = cute::SM90::GMMA;
    constexpr auto kK = gmma::Major::K;
    using Atom = std::conditional_t<TokenTiles == 4, gmma::MMA_64x32x16_F32F16F16_RS<kK, kK>,
                                    std::conditional_t<TokenTiles == 8, gmma::MMA_64x64x16_F32F16F16_RS<kK, kK>,
                                                       gmma::MMA_64x128x16_F32F16F16_RS<kK, kK>>>;
    Atom::fma(a0, a1, a2, a3, b, sums[I / 4][First + I % 4]...);
  }
};
#endif

}  // namespace turbo::cuda
