#include <algorithm>
#include <optional>

#include "turbo/backends/cuda/experts/experts.h"
#include "turbo/backends/cuda/experts/routing.cuh"
#include "turbo/backends/cuda/gemm/hopper/pipelined.h"
#include "turbo/backends/cuda/gemm/streaming.cuh"
#include "turbo/backends/cuda/gemm/tiled.cuh"

namespace turbo::cuda {
namespace {

// Up to this many tokens, the product that makes their terms also adds them, which saves a launch.
constexpr int kMixedInPlaceTokens = 8;

// The products of all slots, each with its own expert's rows.
struct GroupedProduct {
  Product all;             // of the whole stack of experts, with a row of output for each slot
  int rows;                // of one expert
  const int* slot_tokens;  // the row of x that each slot reads, or null if x has one for each
  const ExpertTile* tiles;
  const int* tile_count;
  bool mixes;
  Mixture mixture;
};

// One block's share of that, which the loops see as a whole product that fits one block.
struct TileProduct : Product {
  __device__ TileProduct(const GroupedProduct& grouped, const ExpertTile& tile, int first_row)
      : Product(grouped.all), slot_tokens(grouped.slot_tokens), first_slot(tile.first_slot) {
    const int stride = expert_stride(grouped.rows), stacked_row = tile.expert * stride + first_row;
    matrix.weights += stacked_row / MmaTile::kRows * matrix.tile_bytes;
    matrix.row_terms += stacked_row;
    matrix.rows = grouped.rows - first_row;
    matrix.padded_rows = stride - first_row;
    tokens = tile.slots;
    const int64_t first_output = first_slot * out_stride + (epilogue == Epilogue::swiglu ? first_row / 2 : first_row);
    out = static_cast<char*>(out) + first_output * (out_is_half ? sizeof(half) : sizeof(float));
  }

  __device__ static unsigned token_block() { return 0; }
  __device__ static unsigned row_block() { return 0; }
  __device__ static unsigned split() { return 0; }
  __device__ static unsigned splits() { return 1; }

  __device__ const half* x_row(int token) const {
    const int slot = first_slot + min(token, tokens - 1);
    return x + int64_t{slot_tokens ? load_input(slot_tokens + slot) : slot} * matrix.columns;
  }

  const int* slot_tokens;
  int first_slot;
};

// A block for each run of rows of each tile that there could be. Rows vary fastest and an expert's tiles are
// neighbours, so blocks that run together share their inputs and their weights in the L2 cache.
template <class Loop>
__global__ void __launch_bounds__(Loop::kMaxThreads, Loop::kMinBlocks) grouped_gemm(const GroupedProduct grouped) {
  extern __shared__ __align__(16) float grouped_shared[];
  const int row_blocks = ceil_div(grouped.rows, Loop::kRows);
  const int index = blockIdx.x / row_blocks, row_block = blockIdx.x % row_blocks, first_row = row_block * Loop::kRows;
  await_inputs();
  const int tiles = *grouped.tile_count;
  const ExpertTile tile = grouped.tiles[index];
  if (index >= tiles) return;
  Loop::run(TileProduct(grouped, tile, first_row), grouped_shared);

  if constexpr (Loop::kTokens == kMixedInPlaceTokens) {
    if (!grouped.mixes || !arrives_last(grouped.all.counters + row_block, tiles)) return;
    constexpr int kQuads = Loop::kRows / 4;
    for (int i = threadIdx.x; i < grouped.mixture.tokens * kQuads; i += blockDim.x) {
      const int column = first_row + i % kQuads * 4;
      if (column < grouped.rows) grouped.mixture.store(i / kQuads, column);
    }
  }
}

struct GroupedKernel {
  void (*function)(GroupedProduct);
  int rows, tokens;  // of a block
  int strip_columns;
  int warps;         // at most, if it streams
  int shared_bytes;  // for that many
  bool streams;
};

template <class Loop>
GroupedKernel kernel_of(int shared_bytes, bool streams) {
  constexpr int kWarps = Loop::kMaxThreads / kWarp;
  return {grouped_gemm<Loop>, Loop::kRows, Loop::kTokens, Loop::kStripColumns, kWarps, shared_bytes, streams};
}

// A format's kernel for tiles of that many tokens, if it has one. Hopper's pipelined product is not among these.
template <class Format>
std::optional<GroupedKernel> kernel_of(Format, int tokens) {
  constexpr int kLongStrip = Format::kGroup >= 64 ? 4 : 2, kShortStrip = Format::kBits == 4 ? 2 : 1;
  using Few = Streaming<Format, 1, Format::kGroup == 0 ? 1 : kLongStrip, TileProduct>;
  if (tokens == Few::kTokens) return kernel_of<Few>(Few::kMaxThreads / kWarp * Few::kSharedBytesPerWarp, true);
  if constexpr (!Format::kSpreadPairs) {
    using Some = Tiled<Format, 4, kShortStrip, 4, 1, kArch == 70 ? 2 : 3, TileProduct>;
    using Many = Tiled<Format, 8, kShortStrip, 4, 1, 2, TileProduct>;
    if (tokens == Some::kTokens) return kernel_of<Some>(Some::kSharedBytes, false);
    if (tokens == Many::kTokens) return kernel_of<Many>(Many::kSharedBytes, false);
  }
  return {};
}

std::optional<GroupedKernel> kernel_for(const Matrix& matrix, int tokens) {
  return with_format(matrix.shape.format, [tokens](auto format) { return kernel_of(format, tokens); });
}

// The tokens of a tile, for each variant. One routing serves both products, so both must have a kernel for them.
std::vector<int> tile_sizes(const MixExperts& op) {
  const bool pipelined = kArch == 90 && op.gate_up->shape.format.quantized() && op.down->shape.format.quantized();
  return pipelined ? std::vector{8, 16, 32, 64, 128} : std::vector{8, 32, 64};
}

// Only an expert's last tile can be short, and no token chooses an expert twice.
int64_t most_tiles(const MixExperts& op, int tile_slots) {
  const int64_t slots = op.x.rows * op.chosen, experts = std::min(op.scores.columns, slots);
  return std::min((slots + experts * (tile_slots - 1)) / tile_slots, experts * ceil_div(op.x.rows, tile_slots));
}

void launch_product(const GroupedKernel& kernel, const GroupedProduct& product, int64_t tiles,
                    const Launcher& launcher) {
  const int64_t blocks = tiles * ceil_div(product.rows, kernel.rows);
  int warps = kernel.warps;
  if (kernel.streams) {
    // As many as fill the card in one wave, while each still has two strips to keep in flight.
    constexpr int kResidentWarps = 16;
    const int64_t strips = product.all.matrix.padded_columns / kernel.strip_columns;
    const int64_t useful = std::min(launcher.multiprocessors * kResidentWarps / blocks, ceil_div(strips, 2));
    warps = static_cast<int>(std::clamp<int64_t>(useful, 2, kernel.warps));
  }
  launcher.early("grouped_gemm", kernel.function, blocks, warps * kWarp, kernel.shared_bytes / kernel.warps * warps,
                 product);
}

// For an op whose tables fit the scratch buffer.
void launch_run(const MixExperts& op, int tile_tokens, const Launcher& launcher) {
  const int64_t slots = op.x.rows * op.chosen;
  const int hidden = static_cast<int>(op.x.columns), width = static_cast<int>(op.down->shape.columns);
  const ExpertScratch layout(slots, hidden, width, sizeof(half));
  char* const scratch = launcher.scratch;
  const Routing routing{
      reinterpret_cast<ExpertChoice*>(scratch + layout.choices), reinterpret_cast<int*>(scratch + layout.slot_tokens),
      reinterpret_cast<ExpertTile*>(scratch + layout.tiles), reinterpret_cast<int*>(scratch + layout.tile_count)};
  const Tensor units{scratch + layout.units, DType::f16, slots, width, width, {}};
  const Tensor terms{scratch + layout.terms, DType::f32, slots, hidden, hidden, {}};
  const Mixture mixture(op, routing, terms.as<float>());
  const bool mixes = tile_tokens == kMixedInPlaceTokens && op.x.rows <= kMixedInPlaceTokens;

  // The first product's x has a row for each token, and the second's for each slot.
  const auto multiply = [&](Linear product, int rows, bool first) {
    if (const auto kernel = kernel_for(*product.matrix, tile_tokens)) {
      const GroupedProduct grouped{
          {product, launcher}, rows,   first ? routing.slot_tokens : nullptr, routing.tiles, routing.tile_count,
          mixes && !first,     mixture};
      launch_product(*kernel, grouped, most_tiles(op, tile_tokens), launcher);
    } else if constexpr (kArch == 90) {
      if (first) {
        // The TMA copies only neighbouring rows. The terms' place is free until the second product.
        product.x = {terms.data, DType::f16, slots, hidden, hidden, {}};
        launch_gather(op.x, routing, product.x, launcher);
      }
      launch_pipelined(product, tile_tokens, launcher, {routing.tiles, routing.tile_count, rows});
    }
  };
  launch_routing(op, routing, tile_tokens, launcher);
  multiply({op.x, op.gate_up, Epilogue::swiglu, units, 1, op.hidden_scale}, 2 * width, true);
  multiply({units, op.down, Epilogue::store, terms, 1 / op.hidden_scale, 1}, hidden, false);
  if (!mixes) launch_mixture(mixture, launcher);
}

}  // namespace

void load_expert_kernels() {
  load_routing_kernels();
  for_each_format([](auto format) {
    for (const int tokens : {8, 32, 64}) {
      if (const auto kernel = kernel_of(format, tokens)) load_kernel(kernel->function, kernel->shared_bytes);
    }
  });
}

std::vector<std::string> variants(const MixExperts& op) {
  std::vector<std::string> names;
  for (const int tokens : tile_sizes(op)) names.push_back(concat("grouped-", tokens));
  return names;
}

void launch(const MixExperts& op, size_t variant, const Launcher& launcher) {
  for (int64_t first = 0; first < op.x.rows; first += kCudaExpertTokens) {
    MixExperts run = op;
    for (Tensor* tensor : {&run.x, &run.scores, &run.shared, &run.shared_score, &run.out}) {
      if (*tensor) *tensor = tensor->slice_rows(first, std::min(kCudaExpertTokens, op.x.rows - first));
    }
    launch_run(run, tile_sizes(op)[variant], launcher);
  }
}

void launch(const MixExperts& op, const Launcher& launcher) {
  // Wider tiles read the weights less often, but half of each expert's last one is wasted.
  const int64_t average = std::min(op.x.rows, kCudaExpertTokens) * op.chosen / op.scores.columns;
  const std::vector<int> sizes = tile_sizes(op);
  size_t variant = 0;
  if (sizes[1] == 16) {
    if (op.x.rows > kMixedInPlaceTokens && average > 5)
      variant = average <= 11 ? 1 : average <= 24 ? 2 : average < 64 ? 3 : 4;
  } else if (op.x.rows > kMixedInPlaceTokens && average > 8) {
    variant = average <= 48 ? 1 : 2;
  }
  launch(op, variant, launcher);
}

}  // namespace turbo::cuda
