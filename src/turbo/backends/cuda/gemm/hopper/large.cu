// Hopper's large product of dense weights: CUTLASS's collective main loop, with its TMA copies and wgmma, in a
// persistent kernel that ends in our epilogue. Two blocks form a cluster, and each fetches half of their weights.
#include "turbo/backends/cuda/gemm/large.h"

#include <cutlass/arch/reg_reconfig.h>

#include <cutlass/gemm/collective/collective_builder.hpp>

#include "turbo/backends/cuda/gemm/hopper/persistent.cuh"
#include "turbo/backends/cuda/gemm/product.cuh"

namespace turbo::cuda {
namespace {

constexpr int kDepth = 64, kCluster = 2, kThreads = 3 * kWarpgroup;
// A warp's sums pass through a table of this size, after which each lane has four neighbouring rows.
constexpr int kTableTokens = 16, kTableRows = 64;

template <int Rows>
struct Large {
  // Two warpgroups share a wide tile. They take narrow ones by turns, which hides one's epilogue behind the other.
  static constexpr bool kByTurns = Rows == 128;
  static constexpr int kTileThreads = kByTurns ? kWarpgroup : 2 * kWarpgroup;

  // CUTLASS's M is our tokens, and its N our rows.
  using Tile = cute::Shape<cute::Int<kLargeTokens>, cute::Int<Rows>, cute::Int<kDepth>>;
  using Cluster = cute::Shape<cute::Int<kCluster>, cute::_1, cute::_1>;
  using Loop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, cutlass::half_t, cutlass::layout::RowMajor, 8,
      cutlass::half_t, cutlass::layout::ColumnMajor, 8, float, Tile, Cluster,
      cutlass::gemm::collective::StageCount<kByTurns ? 6 : 4>,
      std::conditional_t<kByTurns, cutlass::gemm::KernelTmaWarpSpecializedPingpong,
                         cutlass::gemm::KernelTmaWarpSpecializedCooperative>>::CollectiveOp;
  using Pipeline = typename Loop::MainloopPipeline;
  using Copies = typename Loop::Params;

  struct Shared {
    typename Loop::TensorStorage ring;
    float tables[2 * kWarpgroup / kWarp][kTableTokens * kTableRows];
    typename Loop::PipelineStorage barriers;
  };

  // The cluster's `index`th tile, and this block's part of it.
  __device__ static int tile_of(int index) { return (blockIdx.x + index * gridDim.x) / kCluster; }
  __device__ static TileOrder::Place place_of(const TileOrder& order, int index) {
    const auto [token_blocks, row_block] = order.place(tile_of(index));
    return {token_blocks * kCluster + static_cast<int>(blockIdx.x % kCluster), row_block};
  }

  __device__ static void copy(const Copies& copies, const Product& p, const TileOrder& order, Pipeline pipeline,
                              Shared& shared) {
    Loop loop;
    const auto tensors = loop.load_init(cute::make_shape(p.tokens, p.matrix.rows, p.matrix.columns, 1), copies);
    const int steps = ceil_div(p.matrix.columns, kDepth);
    auto at = cutlass::make_producer_start_state<Pipeline>();
    for (int index = 0; tile_of(index) < order.tiles(); ++index, at.advance(steps)) {
      const auto [token_block, row_block] = place_of(order, index);
      loop.load(copies, pipeline, at, tensors, cute::make_coord(token_block, row_block, cute::_, 0),
                cute::make_coord_iterator(steps), steps, threadIdx.x, cute::block_rank_in_cluster(), shared.ring);
    }
    loop.load_tail(pipeline, at);  // the other block still signals to this one's barriers
  }

  // Rows are swizzled in eights, so that neither the stores nor the loads meet a bank twice.
  __device__ static float* cell(float* table, int token, int row) {
    return table + token * kTableRows + (row ^ token % 4 * 8);
  }

  template <class Sums>
  __device__ static void store(const Product& p, int first_token, int first_row, const Sums& sums, float* table) {
    constexpr int kPassSums = kTableTokens * kTableRows / kWarp, kAcross = Rows / kTableRows;
    constexpr int kPasses = decltype(cute::size(sums))::value / kPassSums, kQuads = kTableRows / 4;
    const int lane = threadIdx.x % kWarp, own_row = lane % kQuads * 4, own_token = lane / kQuads;
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass) {
      const int from = first_token + pass / kAcross * 64;  // a warpgroup's MMA takes 64 tokens
      const FourRows rows(p, first_row + pass % kAcross * kTableRows + own_row);
      __syncwarp();
#pragma unroll
      for (int of = 0; of < kPasses; ++of) {
        if (pass != of) continue;
#pragma unroll
        for (int i = 0; i < kPassSums; i += 2) {
          *reinterpret_cast<float2*>(cell(table, lane / 4 + i % 4 * 4, i / 4 * 8 + lane % 4 * 2)) = {
              sums(of * kPassSums + i), sums(of * kPassSums + i + 1)};
        }
      }
      __syncwarp();
      if (from + own_token >= p.tokens) continue;
      rows.store_batch<kTableTokens / 2>(from + own_token, 2, p.tokens, [&](auto&, auto& four) {
#pragma unroll
        for (int i = 0; i < kTableTokens / 2; ++i) {
          four[i] = *reinterpret_cast<const float4*>(cell(table, own_token + 2 * i, own_row));
        }
      });
    }
  }

  // `thread` counts among the two warpgroups that multiply.
  __device__ static void multiply(const Copies& copies, const Product& p, const TileOrder& order, Pipeline pipeline,
                                  Shared& shared, int thread) {
    Loop loop;
    const int steps = ceil_div(p.matrix.columns, kDepth), group = thread / kWarpgroup;
    constexpr int kStride = kByTurns ? 2 : 1;
    typename Loop::PipelineState at;
    if (kByTurns && group == 1) at.advance(steps);
    for (int index = kByTurns ? group : 0; tile_of(index) < order.tiles(); index += kStride) {
      auto sums = cute::partition_fragment_C(typename Loop::TiledMma{}, cute::take<0, 2>(Tile{}));
      if (kByTurns && index > 0) cutlass::arch::NamedBarrier::sync(2 * kWarpgroup, group);
      loop.mma(pipeline, at, sums, steps, thread % kTileThreads, shared.ring, copies);
      if (kByTurns && tile_of(index + 1) < order.tiles())
        cutlass::arch::NamedBarrier::arrive(2 * kWarpgroup, 1 - group);
      loop.mma_tail(pipeline, at, steps);
      cute::warpgroup_fence_operand(sums);
      at.advance(kStride * steps);
      const auto [token_block, row_block] = place_of(order, index);
      store(p, token_block * kLargeTokens + thread % kTileThreads / kWarp * kTableTokens, row_block * Rows, sums,
            shared.tables[thread / kWarp]);
    }
  }
};

template <int Rows>
__global__ void __cluster_dims__(kCluster, 1, 1) __launch_bounds__(kThreads, 1)
    gemm(const __grid_constant__ typename Large<Rows>::Copies copies, const Product p, const TileOrder order) {
  using Kernel = Large<Rows>;
  using Pipeline = typename Kernel::Pipeline;
  extern __shared__ __align__(1024) char large_shared[];
  auto& shared = *reinterpret_cast<typename Kernel::Shared*>(large_shared);
  const int warp = cutlass::canonical_warp_idx_sync();
  const bool multiplies = warp >= kWarpgroup / kWarp;

  typename Pipeline::Params roles;
  roles.transaction_bytes = copies.tma_transaction_bytes;
  if (warp == 0) roles.role = Pipeline::ThreadCategory::Producer;
  if (multiplies) roles.role = Pipeline::ThreadCategory::Consumer;
  roles.is_leader = threadIdx.x == 0;
  roles.num_consumers = Kernel::kTileThreads;
  const Pipeline pipeline(shared.barriers, roles, typename Kernel::Cluster{});
  if (threadIdx.x == 0) Kernel::Loop::prefetch_tma_descriptors(copies);
  cute::cluster_sync();
  await_inputs();

  if (!multiplies) {
    cutlass::arch::warpgroup_reg_dealloc<kCopyingRegisters>();
    if (warp == 0) Kernel::copy(copies, p, order, pipeline, shared);
  } else {
    cutlass::arch::warpgroup_reg_alloc<kMultiplyingRegisters>();
    Kernel::multiply(copies, p, order, pipeline, shared, threadIdx.x - kWarpgroup);
  }
}

template <int Rows>
void launch_tiles(const Product& p, const Launcher& launcher) {
  const auto stride = [](int64_t columns) { return cute::make_stride(columns, cute::_1{}, int64_t{0}); };
  const auto copies = Large<Rows>::Loop::to_underlying_arguments(
      cute::make_shape(p.tokens, p.matrix.rows, p.matrix.columns, 1),
      {reinterpret_cast<const cutlass::half_t*>(p.x), stride(p.matrix.columns),
       reinterpret_cast<const cutlass::half_t*>(p.matrix.weights), stride(p.matrix.padded_columns)},
      nullptr);
  const TileOrder order{ceil_div(p.tokens, kCluster * kLargeTokens), ceil_div(p.matrix.rows, Rows)};
  const int blocks = kCluster * std::min(order.tiles(), launcher.multiprocessors / kCluster);
  launcher.early("the large GEMM", gemm<Rows>, blocks, kThreads, sizeof(typename Large<Rows>::Shared), copies, p,
                 order);
}

}  // namespace

void launch_large(const Linear& op, int rows, const Launcher& launcher) {
  const Product p(op, launcher);
  rows == 128 ? launch_tiles<128>(p, launcher) : launch_tiles<256>(p, launcher);
}

void load_large_kernels() {
  load_kernel(gemm<128>, sizeof(Large<128>::Shared));
  load_kernel(gemm<256>, sizeof(Large<256>::Shared));
}

}  // namespace turbo::cuda
