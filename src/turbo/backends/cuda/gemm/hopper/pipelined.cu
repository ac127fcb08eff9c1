// One warp copies packed records into a ring in shared memory, and another copies x beside them, both through the TMA.
// Eight warps each dequantise 32 rows in registers, as wgmma's A operand, while it multiplies the tile before.
// CUTLASS's mixed-input collective works alike, but wants its own copy of the weights and has no groups of 32.
#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/copy_sm90_tma.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <cutlass/cuda_host_adapter.hpp>
#include <tuple>
#include <utility>

#include "turbo/backends/cuda/gemm/hopper/schedule.cuh"

namespace turbo::cuda {
namespace {

constexpr int kMultiplyingWarps = Schedule::kRows / MmaTile::kRows;
// x arrives in boxes whose rows are 128 bytes, swizzled as wgmma reads them.
constexpr int kBoxColumns = 64, kBoxes = CudaMatrixLayout::kRecordColumns / kBoxColumns;

// By value, or the compiler would choose between addresses, and move the sums to local memory.
__device__ float4 pick(bool first, float4 a, float4 b) {
  return {first ? a.x : b.x, first ? a.y : b.y, first ? a.z : b.z, first ? a.w : b.w};
}

template <class Format, int Tokens>
struct Pipelined {
  static constexpr int kTokenTiles = Tokens / MmaTile::kColumns;
  // Only the widest tile needs the copying warps' registers, and only a whole warpgroup can give them up.
  static constexpr bool kTakesRegisters = Tokens > 64;
  static constexpr int kThreads = (kMultiplyingWarps + (kTakesRegisters ? 4 : 2)) * kWarp;
  static constexpr int kStageBytes = kBoxes * Tokens * kBoxColumns * 2 + kMultiplyingWarps * Format::kRecordBytes;
  // The first x waits behind a whole ring of weights, so where memory is the bound, a shorter ring is faster.
  static constexpr int kStages = std::max(3, (Tokens <= 32 ? 108 : Tokens == 64 ? 144 : 208) * 1024 / kStageBytes);
  using Sums = MmaTile::Sums[kTokenTiles];

  struct Ring {
    half x[kStages][kBoxes][Tokens][kBoxColumns];
    char weights[kStages][kMultiplyingWarps][Format::kRecordBytes];
    cutlass::arch::ClusterTransactionBarrier full[kStages];
    cutlass::arch::ClusterBarrier empty[kStages];
  };

  struct Cursor {
    __device__ void advance() {
      if (++stage == kStages) stage = 0, lap ^= 1;
    }
    int stage = 0;
    uint32_t lap = 0;
  };

  // copy(task, record, stage, barrier) starts to fill `bytes` of a stage.
  template <class Copy>
  __device__ static void fill(Ring& ring, const Schedule& schedule, int bytes, Copy copy) {
    if (!cute::elect_one_sync()) return;
    Cursor at;
    for (int index = 0; const Task task = schedule.task(index); ++index) {
#pragma unroll 1
      for (int record = task.begin; record < task.end; ++record, at.advance()) {
        ring.empty[at.stage].wait(at.lap ^ 1);
        ring.full[at.stage].arrive_and_expect_tx(bytes);
        copy(task, record, at.stage, reinterpret_cast<uint64_t*>(&ring.full[at.stage]));
      }
    }
  }

  // Unless it depends on the routing, the ring fills with weights while earlier kernels still run.
  __device__ static void copy_weights(Ring& ring, const PackedMatrix& matrix, const Schedule& schedule) {
    if (schedule.grouping.tiles) await_inputs();
    const int bytes = matrix.record_bytes;
    const uint64_t policy = Tokens <= 64 ? kEvictFirst : kEvictNormal;
    fill(ring, schedule, kMultiplyingWarps * bytes, [&](const Task& task, int record, int stage, uint64_t* barrier) {
      const int first = (task.expert_row + task.first_row) / MmaTile::kRows;
#pragma unroll 2
      for (int warp = 0; warp < kMultiplyingWarps; ++warp) {
        asm volatile(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], "
            "%4;" ::"r"(cute::cast_smem_ptr_to_uint(ring.weights[stage][warp])),
            "l"(matrix.row_tile(first + warp) + record * bytes), "r"(bytes), "r"(cute::cast_smem_ptr_to_uint(barrier)),
            "l"(policy)
            : "memory");
      }
    });
  }

  // What lies beyond x's tokens or columns arrives as zeros.
  __device__ static void copy_x(Ring& ring, const CUtensorMap& x, const Schedule& schedule) {
    cute::prefetch_tma_descriptor(&x);
    await_inputs();
    fill(ring, schedule, sizeof(ring.x[0]), [&](const Task& task, int record, int stage, uint64_t* barrier) {
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        cute::SM90_TMA_LOAD_2D::copy(&x, barrier, kEvictNormal, ring.x[stage][box],
                                     (record * kBoxes + box) * kBoxColumns, task.first_token);
      }
    });
  }

  // Keeps the compiler from moving a use of the sums to where a wgmma may still be writing them.
  __device__ static void pin(Sums& sums) {
#pragma unroll
    for (int i = 0; i < kTokenTiles * MmaTile::kSums; ++i) {
      cute::warpgroup_fence_operand(sums[i / MmaTile::kSums][i % MmaTile::kSums]);
    }
  }

  // Half of each warp's rows, by 16 columns. A and the sums are laid out as for a warp's own MMA.
  template <int First, size_t... I>
  __device__ static void m64k16(Sums& sums, uint4 a, uint64_t x, std::index_sequence<I...>) {
    namespace gmma = cute::SM90::GMMA;
    constexpr auto kK = gmma::Major::K;
    using Atoms = std::tuple<gmma::MMA_64x16x16_F32F16F16_RS<kK, kK>, gmma::MMA_64x32x16_F32F16F16_RS<kK, kK>,
                             gmma::MMA_64x64x16_F32F16F16_RS<kK, kK>, gmma::MMA_64x128x16_F32F16F16_RS<kK, kK>>;
    using Atom = std::tuple_element_t<Tokens == 128 ? 3 : Tokens / 32, Atoms>;
    Atom::fma(a.x, a.y, a.z, a.w, x, sums[I / 4][First + I % 4]...);
  }

  // A descriptor counts in 16 bytes. It holds the address, the step to the next 8 tokens, and the swizzle.
  __device__ static uint64_t describe(const half* x) {
    return cute::cast_smem_ptr_to_uint(x) / 16 % (1 << 14) | uint64_t{1} << 16 | uint64_t{kBoxColumns} << 32 |
           uint64_t{1} << 62;
  }

  __device__ static void multiply(Ring& ring, Cursor& at, const PackedMatrix& matrix, int records, int warp, int lane,
                                  Sums& sums) {
    constexpr auto kHalf = std::make_index_sequence<kTokenTiles * 4>();
    int previous = -1;
    __syncwarp();
    pin(sums);
#pragma unroll 1
    for (int record = 0; record < records; ++record, previous = at.stage, at.advance()) {
      ring.full[at.stage].wait(at.lap);
      typename Format::template Strip<Format::kRecordTiles> weights;
      weights.template load<FromShared>(matrix, ring.weights[at.stage][warp], 0, lane);
      const uint64_t first = describe(ring.x[at.stage][0][0]);
#pragma unroll
      for (int tile = 0; tile < Format::kRecordTiles; ++tile) {
        uint4 a[MmaTile::kAChunks];
        weights.template unpack<true>(tile, a);
#pragma unroll
        for (uint4& chunk : a) asm volatile("" : "+r"(chunk.x), "+r"(chunk.y), "+r"(chunk.z), "+r"(chunk.w)::"memory");
        const uint64_t x = first + (tile / 2 * Tokens * kBoxColumns + tile % 2 * MmaTile::kDepth) / 8;
        cute::warpgroup_arrive();
        m64k16<0>(sums, {a[0].x, a[1].x, a[0].y, a[1].y}, x, kHalf);
        m64k16<4>(sums, {a[2].x, a[3].x, a[2].y, a[3].y}, x, kHalf);
        m64k16<0>(sums, {a[0].z, a[1].z, a[0].w, a[1].w}, x + 2, kHalf);
        m64k16<4>(sums, {a[2].z, a[3].z, a[2].w, a[3].w}, x + 2, kHalf);
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
        if (tile == 0 && previous >= 0 && lane == 0) ring.empty[previous].arrive();
      }
    }
    cute::warpgroup_wait<0>();
    pin(sums);
    if (lane == 0) ring.empty[previous].arrive();
  }

  // In passes, since the epilogue is too long to repeat for every token. A pass picks its sums out of the registers.
  __device__ static void store(const FourRows& rows, int first_token, int end_token, const Sums& sums) {
    constexpr int kBatch = std::min(kTokenTiles, kTakesRegisters ? 8 : 4), kPasses = 2 * kTokenTiles / kBatch;
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass) {
      const int token = first_token + pass / 2 * kBatch * MmaTile::kColumns + pass % 2;
      if (token >= end_token) return;
      rows.store_batch<kBatch>(token, MmaTile::kColumns, end_token, [&](auto&, auto& four) {
#pragma unroll
        for (int i = 0; i < kPasses * kBatch; ++i) {
          const int of = i / kBatch;
          four[i % kBatch] = pick(pass == of, four_sums(sums[of / 2 * kBatch + i % kBatch], of % 2), four[i % kBatch]);
        }
      });
    }
  }

  __device__ static void multiply_tasks(Ring& ring, const Product& p, const Schedule& schedule, int warp) {
    const int lane = threadIdx.x % kWarp;
    const int own_row = warp * MmaTile::kRows + weight_row(lane, 0), own_token = MmaTile::sum_column(lane, 0);
    await_inputs();
    Cursor at;
    Task next = schedule.task(0);
    for (int index = 1; next; ++index) {
      const Task task = next;
      next = schedule.task(index);
      const FourRows rows(p, task.first_row + own_row, task.expert_row);
      Sums sums = {};
      multiply(ring, at, p.matrix, task.end - task.begin, warp, lane, sums);
      if (task.partial < 0) {
        store(rows, task.first_token + own_token, task.end_token, sums);
        continue;
      }
#pragma unroll
      for (int i = 0; i < 2 * kTokenTiles; ++i) {
        const int token = own_token + i / 2 * MmaTile::kColumns + i % 2;
        if (task.first_token + token >= task.end_token) continue;
        *schedule.partial_sums(p, task.partial, token, own_row) = four_sums(sums[i / 2], i % 2);
      }
    }
  }
};

template <class Loop>
__global__ void __launch_bounds__(Loop::kThreads, 1)
    pipelined_gemm(const __grid_constant__ CUtensorMap x, const Product p, const Schedule schedule) {
  extern __shared__ __align__(1024) char ring_bytes[];
  auto& ring = *reinterpret_cast<typename Loop::Ring*>(ring_bytes);
  if (threadIdx.x < Loop::kStages) {
    ring.full[threadIdx.x].init(2);
    ring.empty[threadIdx.x].init(kMultiplyingWarps);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  // The shuffle tells the compiler that a warp's lanes agree.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  if (warp >= kMultiplyingWarps) {
    if constexpr (Loop::kTakesRegisters) cutlass::arch::warpgroup_reg_dealloc<kCopyingRegisters>();
    if (warp == kMultiplyingWarps) Loop::copy_weights(ring, p.matrix, schedule);
    if (warp == kMultiplyingWarps + 1) Loop::copy_x(ring, x, schedule);
  } else {
    if constexpr (Loop::kTakesRegisters) cutlass::arch::warpgroup_reg_alloc<kMultiplyingRegisters>();
    Loop::multiply_tasks(ring, p, schedule, warp);
  }
}

constexpr int kMergeQuads = Schedule::kRows / 4, kMergeTokens = 4;

// Adds each shared tile's tables, in a fixed order. The grid is [shared tiles, runs of tokens].
__global__ void __launch_bounds__(kMergeQuads* kMergeTokens) merge_partials(const Product p, const Schedule schedule) {
  const int row = threadIdx.x * 4, token = blockIdx.y * kMergeTokens + threadIdx.y;
  const Task tile = schedule.tile_task(schedule.whole_tiles() + blockIdx.x, 0, 0, 0);
  const int first = schedule.first_partial(blockIdx.x), last = schedule.last_partial(blockIdx.x);
  const FourRows rows(p, tile.first_row + row);
  await_inputs();
  if (tile.first_token + token >= tile.end_token) return;
  rows.store_batch<1>(tile.first_token + token, 1, tile.end_token, [&](auto&, auto& sums) {
    constexpr int kAtOnce = 8;  // so that their loads overlap
#pragma unroll 1
    for (int from = first; from <= last; from += kAtOnce) {
      float4 parts[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        parts[i] = from + i <= last ? __ldcg(schedule.partial_sums(p, from + i, token, row)) : float4{};
      }
#pragma unroll
      for (const float4& part : parts) sums[0] = sums[0] + part;
    }
  });
}

CUtensorMap boxes_of(const Tensor& x, int tokens) {
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(x.columns), static_cast<cuuint64_t>(x.rows)};
  const cuuint64_t row_bytes = sizes[0] * sizeof(half);
  const cuuint32_t box[] = {kBoxColumns, static_cast<cuuint32_t>(tokens)}, steps[] = {1, 1};
  CUtensorMap map;
  const CUresult status = CUTLASS_CUDA_DRIVER_WRAPPER_CALL(cuTensorMapEncodeTiled)(
      &map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, x.data, sizes, &row_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
      CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require<DeviceError>(status == CUDA_SUCCESS, "describing ", x, " to the TMA: driver error ", int{status});
  return map;
}

// Calls `visit` with each of a quantised format's loops, and its tokens.
template <class Format, class Visit>
void for_each_loop(Format, Visit visit) {
  if constexpr (Format::kGroup != 0) {
    visit(Pipelined<Format, 16>{}, 16), visit(Pipelined<Format, 32>{}, 32);
    visit(Pipelined<Format, 64>{}, 64), visit(Pipelined<Format, 128>{}, 128);
  }
}

}  // namespace

void launch_pipelined(const Linear& op, int tokens, const Launcher& launcher, const Grouping& grouping) {
  Product p(op, launcher);
  if (grouping.tiles) p.matrix.rows = grouping.rows;
  const Schedule schedule(p, tokens, grouping, launcher);
  with_format(op.matrix->shape.format, [&](auto format) {
    for_each_loop(format, [&](auto loop, int size) {
      using Loop = decltype(loop);
      if (size != tokens) return;
      launcher.early("the pipelined GEMM", pipelined_gemm<Loop>, schedule.blocks, Loop::kThreads,
                     sizeof(typename Loop::Ring), boxes_of(op.x, tokens), p, schedule);
    });
  });
  if (schedule.shared_tiles == 0) return;
  const dim3 grid(schedule.shared_tiles, ceil_div(std::min(p.tokens, tokens), kMergeTokens));
  launcher.early("merge_partials", merge_partials, grid, dim3(kMergeQuads, kMergeTokens), 0, p, schedule);
}

void load_pipelined_kernels() {
  load_kernel(merge_partials);
  for_each_format([](auto format) {
    for_each_loop(format, [](auto loop, int) {
      using Loop = decltype(loop);
      load_kernel(pipelined_gemm<Loop>, sizeof(typename Loop::Ring));
    });
  });
}

}  // namespace turbo::cuda
