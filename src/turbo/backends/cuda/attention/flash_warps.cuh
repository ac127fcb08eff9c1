// Flash attention on each warp's own MMAs, for any of problems.cuh. A block takes one tile of rows. Keys arrive in
// shared memory while the values before them are used, and values while their keys are.
#pragma once

#include "turbo/backends/cuda/attention/codes.cuh"
#include "turbo/backends/cuda/attention/problems.cuh"
#include "turbo/backends/cuda/attention/tuning.cuh"

namespace turbo::cuda::attention::warps {

template <int kDim, int kBits>
struct Shape {
  static constexpr int kWarps = flash_tuning(kDim, kBits).warps;
  static constexpr int kRowTiles = flash_tuning(kDim, kBits).row_tiles;
  static constexpr int kKeys = flash_tuning(kDim, kBits).keys;
  static constexpr int kThreads = kWarps * kWarp;
  static constexpr int kWarpRows = kRowTiles * kSlabRows;
  static constexpr int kRows = kWarps * kWarpRows;
  static constexpr int kKeyTiles = kKeys / kSlabRows;
  static constexpr int kDimSlabs = kDim / kSlabDims;
};

template <class Problem>
using ShapeOf = Shape<Problem::kDim, Problem::kBits>;

template <class S>
struct Shared {
  Chunk queries[S::kWarps][S::kRowTiles][S::kDimSlabs][kSlabChunks];
  Chunk keys[S::kKeyTiles][S::kDimSlabs][kSlabChunks];
  Chunk values[S::kKeyTiles][S::kDimSlabs][kSlabChunks];
  Rows rows;  // the main loop has no registers to spare for it
};

// A chunk on its way through registers.
template <int kBits>
struct Held {
  // This thread's chunk of the `index`th slab from `first` on, or zeros.
  __device__ void load(const Chunk* first, unsigned index, bool wanted) {
    const auto& slab = reinterpret_cast<const QuantizedSlab<kBits>*>(first)[index];
    const unsigned place = threadIdx.x % kSlabChunks;
    codes = __ldcg(slab.codes + place);
    scale = wanted ? __ldcg(slab.scales + key_at(place)) : 0;
  }
  __device__ Chunk chunk() const { return expand_chunk<kBits>(codes, scale); }

  Codes<kBits> codes;
  uint32_t scale;
};

template <>
struct Held<16> {
  __device__ Chunk chunk() const { return halves; }

  Chunk halves;
};

// Brings a block's keys and values to shared memory, by turns and in fp16.
template <class Problem>
class Pipeline {
 public:
  using Run = typename Problem::Run;

  __device__ Pipeline(Chunk* to, const Run& from, int written) { request(to, from, written); }

  // A barrier, after which the tile that was last requested is whole, and `to` is no longer read. Requests the next
  // tile, with zeros for the keys from `written` on.
  __device__ void advance(Chunk* to, const Run& from, int written) {
    complete();
    // Loads into registers go before the barrier, or the compiler would put them off until they are needed.
    if constexpr (!kAsync) request(to, from, written);
    __syncthreads();
    if constexpr (kAsync) request(to, from, written);
  }

  // Ends this thread's part of the last request.
  __device__ void complete() {
    if constexpr (kAsync) {
      asm volatile("cp.async.wait_all;" ::: "memory");
    } else {
#pragma unroll
      for (int i = 0; i < kChunks; ++i) to_[i * S::kThreads] = held_[i].chunk();
    }
  }

 private:
  using S = ShapeOf<Problem>;
  static constexpr int kBits = Problem::kBits;
  static constexpr bool kAsync = kArch >= 80 && kBits == 16;
  static constexpr int kChunks = S::kKeyTiles * S::kDimSlabs * kSlabChunks / S::kThreads;
  static_assert(kChunks * S::kThreads == S::kKeyTiles * S::kDimSlabs * kSlabChunks);

  __device__ void request(Chunk* to, const Run& from, int written) {
    to_ = to + threadIdx.x;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const unsigned slab = i * (S::kThreads / kSlabChunks) + threadIdx.x % S::kThreads / kSlabChunks;
      const unsigned place = threadIdx.x % kSlabChunks;
      const int key = slab / S::kDimSlabs * kSlabRows + key_at(place);
      const bool wanted = key < written && from.holds(slab, place);
      if constexpr (kAsync) {
        copy_async(to_ + i * S::kThreads, from.at(slab, place), wanted);
      } else if constexpr (kBits == 16) {
        held_[i].halves = wanted ? __ldcg(from.at(slab, place)) : Chunk{};
      } else {
        held_[i].load(from.first, slab, wanted);
      }
    }
  }

  Chunk* to_;
  Held<kBits> held_[kChunks];  // unless cp.async serves
};

// Writes the finished rows in fp16, laid out as keys are.
template <int kDim>
__device__ void stage_output(Chunk (&slabs)[kDim / kSlabDims][kSlabChunks], RowTile<kDim>& tile) {
  tile.finish();
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float normalizer = tile.rows[r].normalizer();
#pragma unroll
    for (int i = 0; i < kDim / 8; ++i) {
      const int slab = i / 4, side = i / 2 % 2, c = i % 2 * 2;
      const unsigned dim = dim_of(side, quarter_id(), c);
      const float* pair = tile.output[2 * slab + side].at[r] + c;
      Chunk* chunk = &slabs[slab][place_in_slab(row_of(r), dim / kChunkDims)];
      reinterpret_cast<uint32_t*>(chunk)[dim % kChunkDims / 2] =
          pack_halves(pair[0] * normalizer, pair[1] * normalizer);
    }
  }
}

template <class Problem>
__global__ void __launch_bounds__(ShapeOf<Problem>::kThreads, 1) flash_attention(const Problem op) {
  using S = ShapeOf<Problem>;
  constexpr int kDim = Problem::kDim, kKeyChunks = kDim / kChunkDims;
  extern __shared__ Chunk memory[];
  auto& shared = *reinterpret_cast<Shared<S>*>(memory);
  const int warp = threadIdx.x / kWarp, warp_row = warp * S::kWarpRows;

  const Rows found = op.template find_rows<S::kRows>(gridDim.x - 1 - blockIdx.x);
  if (found.count <= 0) return;
  if (threadIdx.x == 0) shared.rows = found;
  const Rows& rows = shared.rows;

  const auto keys_to_read = [](const Rows& rows, int key) {
    return Problem::kPadded ? S::kKeys : rows.last_position + 1 - key;
  };
  int key = op.scoring.first_key(found.first_position) / S::kKeys * S::kKeys;
  int page = op.page_of(found, key);
  Pipeline<Problem> pipeline(shared.keys[0][0], op.keys(found, page, key), keys_to_read(found, key));

#pragma unroll
  for (int i = 0; i < S::kWarpRows / 8; ++i) {
    const int row = i % 2 * 8 + lane_id() / kRowChunks, chunk = lane_id() % kRowChunks;
    const Chunk* query = op.queries[found.head_of(warp_row + i / 2 * kSlabRows + row)] + chunk;
#pragma unroll
    for (int d = 0; d < S::kDimSlabs; ++d) {
      const bool inside = Problem::kPadded || d * kRowChunks + chunk < op.queries.chunks;
      store_query(shared.queries[warp][i / 2][d], row, chunk, inside ? __ldg(query + d * kRowChunks) : Chunk{});
    }
  }
  __syncthreads();

  RowTile<kDim> tiles[S::kRowTiles];
#pragma unroll 1
  do {
    const auto values = op.values(rows, page, key);
    page = op.page_of(rows, key + S::kKeys);
    pipeline.advance(shared.values[0][0], values, rows.last_position + 1 - key);

    Sums scores[S::kRowTiles][S::kKeyTiles] = {};
#pragma unroll
    for (int d = 0; d < S::kDimSlabs; ++d) {
      Slab queries[S::kRowTiles];
#pragma unroll
      for (int t = 0; t < S::kRowTiles; ++t) queries[t] = load_queries(shared.queries[warp][t][d]);
#pragma unroll
      for (int k = 0; k < S::kKeyTiles; ++k) {
        const Slab slab = load_shared_keys(shared.keys[k][d]);
#pragma unroll
        for (int t = 0; t < S::kRowTiles; ++t) add_scores(scores[t][k], queries[t], slab);
      }
    }

    // After the last step this may fetch, from the last page, keys that nobody reads: cheaper than a branch.
    pipeline.advance(shared.keys[0][0], op.keys(rows, page, key + S::kKeys), keys_to_read(rows, key + S::kKeys));

    const bool masked = op.scoring.masks(rows.first_position, rows.last_position, key, S::kKeys);
    Weights weights[S::kRowTiles][S::kKeyTiles];
#pragma unroll
    for (int t = 0; t < S::kRowTiles; ++t) {
      tiles[t].weigh(scores[t], weights[t], op.scoring, key, masked,
                     [&](int r) { return rows.position_of(warp_row + t * kSlabRows + row_of(r)); });
    }

#pragma unroll
    for (int k = 0; k < S::kKeyTiles; ++k) {
#pragma unroll
      for (int d = 0; d < S::kDimSlabs; ++d) {
        const Slab slab = load_shared_values(shared.values[k][d]);
#pragma unroll
        for (int t = 0; t < S::kRowTiles; ++t) add_values(tiles[t].output + 2 * d, weights[t][k], slab);
      }
    }
    key += S::kKeys;
  } while (key <= rows.last_position);
  pipeline.complete();

  // The output leaves by way of the warp's queries, so that it is written in whole rows.
  auto& staged = shared.queries[warp];
#pragma unroll
  for (int t = 0; t < S::kRowTiles; ++t) stage_output(staged[t], tiles[t]);
  __syncwarp();
#pragma unroll 2
  for (unsigned i = lane_id(); i < S::kWarpRows * kKeyChunks; i += kWarp) {
    const int row = i / kKeyChunks, chunk = i % kKeyChunks;
    const Chunk& halves =
        staged[row / kSlabRows][chunk / kRowChunks][place_in_slab(row % kSlabRows, chunk % kRowChunks)];
    op.output.template write<Problem::kBits>(rows, warp_row + row, chunk, halves);
  }
}

template <class Problem>
struct Kernel {
  using S = ShapeOf<Problem>;
  static_assert(sizeof(Shared<S>) <= kMaxSharedBytes);

  static void load() { load_kernel(flash_attention<Problem>, sizeof(Shared<S>)); }

  static void launch(const char* name, const Problem& problem, const Launcher& launcher) {
    launcher(name, flash_attention<Problem>, problem.template tiles<S::kRows>(), S::kThreads, sizeof(Shared<S>),
             problem);
  }
};

}  // namespace turbo::cuda::attention::warps
