// What Hopper adds: products by four warps at once that read shared memory themselves, and barriers in shared memory.
//
// An operand in shared memory is [slabs of 32 dimensions][rows][4 chunks]. The order of a slab's chunks in pages.cuh is
// wgmma's 64-byte swizzle, and its sums and weights lie in a warp's lanes as fragments.cuh has them.
#pragma once

#include <cute/arch/mma_sm90_gmma.hpp>
#include <cute/arch/mma_sm90_gmma_ext.hpp>
#include <utility>

#include "turbo/backends/cuda/attention/fragments.cuh"

namespace turbo::cuda::attention {

inline constexpr int kWarpgroupWarps = 4, kWarpgroup = kWarpgroupWarps * kWarp;

template <int kDim, int kRows>
struct alignas(1024) Operand {
  static constexpr int kDimSlabs = ceil_div(kDim, kSlabDims), kRowTiles = kRows / kSlabRows;

  // wgmma's descriptor counts in chunks: the address, the step to the next slab, and that to the next 8 rows.
  __device__ uint64_t describe(int row_tile = 0) const {
    constexpr uint64_t kSteps = kRowTiles * kSlabChunks << 16 | uint64_t{8 * kRowChunks} << 32,
                       kSwizzle = uint64_t{2} << 62;
    return uint32_t(__cvta_generic_to_shared(slabs[0][row_tile])) / sizeof(Chunk) % (1 << 14) | kSteps | kSwizzle;
  }
  // What to add to that, for each 16 dimensions.
  static __device__ constexpr int offset(int step) { return step / 2 * kRowTiles * kSlabChunks + step % 2 * 2; }

  Chunk slabs[kDimSlabs][kRowTiles][kSlabChunks];
};

namespace wgmma {

namespace gmma = cute::SM90::GMMA;
inline constexpr auto kByRows = gmma::Major::K, kTransposed = gmma::Major::MN;

template <int kKeys>
using ScoreAtom = std::conditional_t<kKeys == 64, gmma::MMA_64x64x16_F32F16F16_SS<kByRows, kByRows>,
                                     gmma::MMA_64x128x16_F32F16F16_SS<kByRows, kByRows>>;

template <int kDim>
using ValueAtom = std::conditional_t<
    kDim == 64, gmma::MMA_64x64x16_F32F16F16_RS<kByRows, kTransposed>,
    std::conditional_t<kDim == 80, gmma::MMA_64x80x16_F32F16F16_RS<kByRows, kTransposed>,
                       std::conditional_t<kDim == 128, gmma::MMA_64x128x16_F32F16F16_RS<kByRows, kTransposed>,
                                          gmma::MMA_64x256x16_F32F16F16_RS<kByRows, kTransposed>>>>;

template <class Atom, size_t... I, class... Inputs>
__device__ void multiply(Sums* sums, bool add, std::index_sequence<I...>, Inputs... inputs) {
  Atom::fma(inputs..., sums[I / 8].at[I / 2 % 2][I / 4 % 2 * 2 + I % 2]..., gmma::ScaleOut(add));
}

// Keeps the compiler from moving a use of the sums to where a wgmma may still be writing them.
template <int kTiles>
__device__ void pin(Sums (&sums)[kTiles]) {
#pragma unroll
  for (int i = 0; i < kTiles * 8; ++i) cute::warpgroup_fence_operand(sums[i / 8].at[i / 4 % 2][i % 4]);
}

// Lets wgmma read all that this thread has waited for.
__device__ inline void see_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Starts scores = queries . keys^T, for the 64 rows from `row_tile` on.
template <int kDim, int kRows, int kKeys>
__device__ void start_scores(Sums (&scores)[kKeys / kSlabRows], const Operand<kDim, kRows>& queries, int row_tile,
                             const Operand<kDim, kKeys>& keys) {
  const uint64_t a = queries.describe(row_tile), b = keys.describe();
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < kDim / 16; ++step) {
    multiply<ScoreAtom<kKeys>>(scores, step > 0, std::make_index_sequence<kKeys / 2>(), a + queries.offset(step),
                               b + keys.offset(step));
  }
  cute::warpgroup_commit_batch();
}

// Starts output += weights . values.
template <int kDim, int kKeys>
__device__ void start_values(Sums (&output)[kDim / 16], Weights (&weights)[kKeys / kSlabRows],
                             const Operand<kDim, kKeys>& values) {
  const uint64_t b = values.describe();
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < kKeys / kSlabRows; ++step) {
    const uint4& a = weights[step].part[0];
    multiply<ValueAtom<kDim>>(output, true, std::make_index_sequence<kDim / 2>(), a.x, a.y, a.z, a.w,
                              b + step * kSlabChunks);
  }
  cute::warpgroup_commit_batch();
}

// Waits for these sums, which `kLater` products were started after.
template <int kLater, int kTiles>
__device__ void finish(Sums (&sums)[kTiles]) {
  cute::warpgroup_wait<kLater>();
  pin(sums);
}

}  // namespace wgmma

// Each phase ends when a fixed number have arrived.
class Barrier {
 public:
  __device__ void start(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }
  __device__ void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory"); }
  // Once this thread's calls of copy_async so far have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  // For the end of this phase or the last. Phase -1 has ended from the start.
  __device__ void await(unsigned phase) {
    asm volatile(
        "{\n"
        ".reg .pred ended;\n"
        "again: mbarrier.try_wait.parity.shared.b64 ended, [%0], %1;\n"
        "@!ended bra again;\n"
        "}" ::"r"(address()),
        "r"(phase % 2)
        : "memory");
  }

 private:
  __device__ uint32_t address() const { return __cvta_generic_to_shared(&state_); }

  uint64_t state_;
};

}  // namespace turbo::cuda::attention
