// Flash attention on Hopper's wgmma, for any of problems.cuh with keys in fp16.
//
// A block stays on its multiprocessor, and takes one tile of rows after another. Its first warpgroup only fetches. Each
// of the others has 64 rows, and computes a step's softmax while the tensor cores add up the values of the step before.
// They take turns at starting their products, so that one's softmax also falls beside the others' products.
#pragma once

#include <algorithm>

#include "turbo/backends/cuda/attention/problems.cuh"
#include "turbo/backends/cuda/attention/tuning.cuh"
#include "turbo/backends/cuda/attention/warpgroup.cuh"

namespace turbo::cuda::attention::hopper {

template <int Dim>
struct Shape {
  static constexpr int kDim = Dim;
  static constexpr int kGroups = hopper_tuning(kDim).warpgroups;
  static constexpr int kKeys = hopper_tuning(kDim).keys;
  static constexpr int kStages = hopper_tuning(kDim).stages;
  static constexpr int kRows = kGroups * kWarpgroupWarps * kSlabRows, kThreads = (1 + kGroups) * kWarpgroup;
  static constexpr int kFetchRegisters = hopper_tuning(kDim).fetch_registers;
  // A block starts with a multiprocessor's 65,536, in eights for each thread.
  static constexpr int kComputeRegisters = (65536 / kThreads / 8 * 8 * (1 + kGroups) - kFetchRegisters) / kGroups;
};

// Buffers that go round between the fetching warpgroup and the others. Each side counts its own uses of them.
template <int kStages>
struct Ring {
  __device__ void start(int fillers, int readers) {
    for (int stage = 0; stage < kStages; ++stage) full[stage].start(fillers), empty[stage].start(readers);
  }
  __device__ void await_room(unsigned use) { empty[use % kStages].await(use / kStages - 1); }
  __device__ void await_data(unsigned use) { full[use % kStages].await(use / kStages); }
  __device__ void release(unsigned use) {
    if (lane_id() == 0) empty[use % kStages].arrive();
  }

  Barrier full[kStages], empty[kStages];
};

template <class S>
struct Shared {
  Operand<S::kDim, S::kRows> queries;
  Operand<S::kDim, S::kKeys> keys[S::kStages], values[S::kStages];
  Ring<1> query_ring;
  Ring<S::kStages> key_ring, value_ring;
  // Of odd and even tiles, since one is written out while the next is fetched. They come with the queries.
  Rows rows[2];
  int next_tile[2];
};

// Named barriers.
inline constexpr int kFetchers = 1, kFirstTurn = 2;

__device__ inline int first_key_of(const Rows& rows, const Scoring& scoring) {
  return scoring.first_key(rows.first_position) / kSlabRows * kSlabRows;
}

// A warp fetches runs of 16 keys, with zeros for those past the end.
template <class S, bool kValues, class Problem>
__device__ void fetch_step(const Problem& op, const Rows& rows, int first_key, Shared<S>& shared, unsigned use) {
  constexpr int kWarpRuns = S::kKeys / kSlabRows / kWarpgroupWarps;
  auto& ring = kValues ? shared.value_ring : shared.key_ring;
  auto& to = (kValues ? shared.values : shared.keys)[use % S::kStages];
  const int warp = threadIdx.x / kWarp;
  int pages[kWarpRuns];
#pragma unroll
  for (int i = 0; i < kWarpRuns; ++i) pages[i] = op.page_of(rows, first_key + (warp + i * kWarpgroupWarps) * kSlabRows);
  ring.await_room(use);
#pragma unroll
  for (int i = 0; i < kWarpRuns; ++i) {
    const int run = warp + i * kWarpgroupWarps, key = first_key + run * kSlabRows;
    const auto from = kValues ? op.values(rows, pages[i], key) : op.keys(rows, pages[i], key);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int place = half * kWarp + lane_id();
      const bool written = key + key_at(place) <= rows.last_position;
#pragma unroll
      for (int slab = 0; slab < to.kDimSlabs; ++slab) {
        copy_async(&to.slabs[slab][run][place], from.at(slab, place), written && from.holds(slab, place));
      }
    }
  }
  ring.full[use % S::kStages].arrive_after_copies();
}

template <class S, class Problem>
__device__ void fetch_queries(const Problem& op, const Rows& rows, Shared<S>& shared, unsigned tile) {
  shared.query_ring.await_room(tile);
  const int chunk = threadIdx.x % kRowChunks;
#pragma unroll 1
  for (unsigned row = threadIdx.x / kRowChunks; row < S::kRows && rows.count > 0; row += kWarpgroup / kRowChunks) {
    const Chunk* query = op.queries[rows.head_of(row)] + chunk;
#pragma unroll
    for (int slab = 0; slab < shared.queries.kDimSlabs; ++slab) {
      copy_async(&shared.queries.slabs[slab][row / kSlabRows][place_in_slab(row % kSlabRows, chunk)],
                 query + slab * kRowChunks, slab * kRowChunks + chunk < op.queries.chunks);
    }
  }
  shared.query_ring.full[0].arrive_after_copies();
  if (threadIdx.x != 0) return;
  shared.rows[tile % 2] = rows;
  shared.query_ring.full[0].arrive();
}

// Blocks draw their next tile from a counter, once for each tile, and the last draw leaves it at zero.
template <class S, class Problem>
__device__ void fetch(const Problem& op, int count, unsigned* drawn, Shared<S>& shared) {
  unsigned tile = 0, use = 0;
#pragma unroll 1
  for (int index = blockIdx.x, draw = 0; index < count; draw ^= 1) {
    const Rows rows = op.template find_rows<S::kRows>(count - 1 - index);
    if (rows.count > 0) {
      int key = first_key_of(rows, op.scoring);
      fetch_step<S, false>(op, rows, key, shared, use);
      fetch_queries(op, rows, shared, tile++);
#pragma unroll 1
      for (; key <= rows.last_position; key += S::kKeys, ++use) {
        if (key + S::kKeys <= rows.last_position) fetch_step<S, false>(op, rows, key + S::kKeys, shared, use + 1);
        fetch_step<S, true>(op, rows, key, shared, use);
      }
    }
    if (threadIdx.x == 0) shared.next_tile[draw] = gridDim.x + atomicInc(drawn, count - 1);
    asm volatile("bar.sync %0, %1;" ::"n"(kFetchers), "n"(kWarpgroup) : "memory");
    index = shared.next_tile[draw];
  }
  fetch_queries(op, Rows{}, shared, tile);  // no rows end the others' work
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// A row's four lanes hold a word of each of a slab's chunks. They trade, so that each has a whole chunk.
__device__ inline Chunk transposed(uint32_t (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2) {
    const bool high = lane_id() & distance;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & distance) continue;
      const uint32_t traded = __shfl_xor_sync(kAllLanes, high ? words[i] : words[i + distance], distance);
      words[i] = high ? traded : words[i];
      words[i + distance] = high ? words[i + distance] : traded;
    }
  }
  return {words[0], words[1], words[2], words[3]};
}

template <int kDim>
__device__ void write_out(const Output& output, const Rows& rows, int first_row, RowTile<kDim>& tile) {
  constexpr int kSlabs = ceil_div(kDim, kSlabDims);
  tile.finish();
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float normalizer = tile.rows[r].normalizer();
    const Output::Row out = output.row(rows, first_row + row_of(r));
    Chunk gates[kSlabs];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) gates[slab] = out.load_gate(slab * kRowChunks + quarter_id());
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      uint32_t words[kRowChunks] = {};
#pragma unroll
      for (int i = 0; i < kRowChunks; ++i) {
        if (slab * kSlabDims + i * kChunkDims >= kDim) break;
        const float* pair = tile.output[2 * slab + i / 2].at[r] + i % 2 * 2;
        words[i] = pack_halves(pair[0] * normalizer, pair[1] * normalizer);
      }
      out.write(slab * kRowChunks + quarter_id(), transposed(words), gates[slab]);
    }
  }
}

template <class S, class Problem>
__device__ void compute(const Problem& op, Shared<S>& shared) {
  constexpr int kKeyTiles = S::kKeys / kSlabRows;
  // The shuffle tells the compiler that a warp agrees, so descriptors stay in uniform registers.
  const int group = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup - 1, 0);
  const int first_row = (threadIdx.x / kWarp - kWarpgroupWarps) * kSlabRows;
  const auto await_turn = [&] {
    asm volatile("bar.sync %0, %1;" ::"r"(kFirstTurn + group), "n"(2 * kWarpgroup) : "memory");
  };
  const auto pass_turn = [&] {
    const int next = group + 1 == S::kGroups ? 0 : group + 1;
    asm volatile("bar.arrive %0, %1;" ::"r"(kFirstTurn + next), "n"(2 * kWarpgroup) : "memory");
  };
  if (group == S::kGroups - 1) pass_turn();

  unsigned use = 0;
#pragma unroll 1
  for (unsigned index = 0;; ++index, ++use) {
    shared.query_ring.await_data(index);
    const Rows& rows = shared.rows[index % 2];
    if (rows.count <= 0) return;
    const int first_position = rows.first_position, last_position = rows.last_position;
    int key = first_key_of(rows, op.scoring);

    RowTile<S::kDim> tile;
    Sums scores[kKeyTiles];
    Weights weights[kKeyTiles];
    const auto start_scores = [&] {
      shared.key_ring.await_data(use);
      wgmma::see_copies();
      await_turn();
      wgmma::start_scores(scores, shared.queries, group * kWarpgroupWarps, shared.keys[use % S::kStages]);
    };
    const auto exponentiate = [&](auto on_raise) {
      shared.key_ring.release(use);
      if (key + S::kKeys > last_position) shared.query_ring.release(index);
      tile.exponentiate(
          scores, op.scoring, key, op.scoring.masks(first_position, last_position, key, S::kKeys),
          [&](int r) { return rows.position_of(first_row + row_of(r)); }, on_raise);
    };
    const auto round_weights = [&] {
#pragma unroll
      for (int i = 0; i < kKeyTiles; ++i) weights[i] = to_weights(scores[i]);
      wgmma::pin(tile.output);
    };

    start_scores();
    pass_turn();
    wgmma::finish<0>(scores);
    exponentiate([](float2) {});
    shared.value_ring.await_data(use);
    round_weights();
#pragma unroll 1
    while ((key += S::kKeys) <= last_position) {
      const unsigned before = use++;
      start_scores();
      wgmma::start_values(tile.output, weights, shared.values[before % S::kStages]);
      pass_turn();
      wgmma::finish<1>(scores);
      bool raised = false;
      float2 factors{};
      exponentiate([&](float2 found) { raised = true, factors = found; });
      wgmma::pin(scores);
      // This loop also keeps the assembler from moving the wait below it above the softmax.
      shared.value_ring.await_data(use);
      wgmma::finish<0>(tile.output);
      shared.value_ring.release(before);
      if (raised) tile.rescale(factors);
      round_weights();
    }
    wgmma::see_copies();
    wgmma::start_values(tile.output, weights, shared.values[use % S::kStages]);
    wgmma::finish<0>(tile.output);
    shared.value_ring.release(use);
    write_out(op.output, rows, first_row, tile);
  }
}

template <class Problem>
__global__ void __launch_bounds__(Shape<Problem::kDim>::kThreads, 1)
    flash_attention(const Problem op, int tiles, unsigned* drawn) {
  using S = Shape<Problem::kDim>;
  extern __shared__ __align__(1024) Chunk aligned_memory[];
  auto& shared = *reinterpret_cast<Shared<S>*>(aligned_memory);
  if (threadIdx.x == 0) {
    constexpr int kReaders = S::kGroups * kWarpgroupWarps;
    shared.query_ring.start(kWarpgroup + 1, kReaders);
    shared.key_ring.start(kWarpgroup, kReaders);
    shared.value_ring.start(kWarpgroup, kReaders);
  }
  __syncthreads();
  await_inputs();
  if (__shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0) == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(S::kFetchRegisters));
    fetch(op, tiles, drawn, shared);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(S::kComputeRegisters));
    compute(op, shared);
  }
}

template <class Problem>
struct Kernel {
  using S = Shape<Problem::kDim>;
  static_assert(sizeof(Shared<S>) <= kMaxSharedBytes);

  static void load() { load_kernel(flash_attention<Problem>, sizeof(Shared<S>)); }

  static void launch(const char* name, const Problem& problem, const Launcher& launcher) {
    const int tiles = problem.template tiles<S::kRows>(), blocks = std::min(tiles, launcher.multiprocessors);
    launcher.early(name, flash_attention<Problem>, blocks, S::kThreads, sizeof(Shared<S>), problem, tiles,
                   reinterpret_cast<unsigned*>(launcher.counters));
  }
};

}  // namespace turbo::cuda::attention::hopper
