#include "turbo/backends/cuda/gemm/gemm.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "turbo/backends/cuda/gemm/hopper/pipelined.h"
#include "turbo/backends/cuda/gemm/large.h"
#include "turbo/backends/cuda/gemm/pack.h"

namespace turbo::cuda {
namespace {

constexpr int kMaxSplits = 16;
// Expanding the weights costs about as much as multiplying a few hundred tokens by them.
constexpr int64_t kLargeFromTokens = 256, kLargeAloneFromTokens = 2048;
constexpr int64_t kStreamingTokens = 16;

// Such as a router: wide tiles would leave a few blocks with long sums, where narrow ones spread them over the card.
bool is_narrow(const GemmClass& products) {
  return products.rows <= 256 && products.tokens <= 256 && products.columns >= 2048;
}

}  // namespace

GemmClass::GemmClass(const Linear& op)
    : bits(op.matrix->shape.format.quantized() ? op.matrix->shape.format.bits : Dense::kBits),
      group(bits == Dense::kBits ? 0 : CudaMatrixLayout::kernel_group(bits, op.matrix->shape.format.group)),
      rows(op.matrix->shape.rows),
      columns(op.matrix->shape.columns),
      tokens(2) {
  while (tokens < op.x.rows) tokens = tokens < 1024 ? std::max<int64_t>(8, tokens * 2) : tokens + 256;
}

std::string GemmClass::name() const { return concat("w", bits, "g", group, "-", rows, "x", columns, "-", tokens); }

std::string GemmChoice::name() const {
  if (kernel) return concat(kernel->name, "/", splits);
  return large_rows ? concat("large-", large_rows, "x", kLargeTokens) : concat("pipelined-", pipelined_tokens);
}

Gemm::Gemm() {
  load_pack_kernels();
  load_large_kernels();
  if constexpr (kArch == 90) load_pipelined_kernels();
  for_each_format([&](auto format) {
    using Format = decltype(format);
    for (const GemmKernel& kernel : load_gemm_kernels<Format>()) {
      int resident = 0;
      check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel.function, kernel.threads,
                                                          kernel.shared_bytes),
            "sizing ", kernel.name);
      kernels_[{Format::kBits, Format::kGroup}].push_back({kernel, std::max(resident, 1)});
    }
  });
}

void Gemm::guess_large(const GemmClass& products, const Launcher& launcher, std::vector<Guess>& guesses) {
  const bool dense = products.bits == Dense::kBits;
  const bool expandable = kArch != 90 && round_up(products.columns, 128) * 2 * MmaTile::kRows <= launcher.scratch_bytes;
  if (kArch == 90 && dense && products.tokens >= kStreamingTokens && products.tokens < kLargeTokens) {
    // Most of each tile is empty, yet wgmma keeps up with memory if there are rows enough. Only timing can tell.
    for (const int rows : kLargeRows) guesses.push_back({{nullptr, 1, rows}, INFINITY});
  }
  if (dense ? products.tokens < kLargeTokens : products.tokens < kLargeFromTokens || !expandable) return;
  // Wide tiles move less, but on Hopper only narrow ones hide their epilogue, which counts where the sums are short.
  const double wide_cost = kArch == 90 ? 0.74 + 220. / products.columns : 0.8;
  for (const int rows : kLargeRows) {
    const int64_t blocks = ceil_div(products.rows, rows) * ceil_div(products.tokens, kLargeTokens);
    const double idle = static_cast<double>(round_up(blocks, launcher.multiprocessors)) / blocks;
    const double expanding = dense ? 1 : 1 + 250. / products.tokens;
    guesses.push_back({{nullptr, 1, rows}, idle * (rows == 128 ? 0.85 : wide_cost) * expanding});
  }
}

void Gemm::guess_splits(const Loaded& loaded, const GemmClass& products, const Launcher& launcher,
                        std::vector<Guess>& guesses) {
  const GemmKernel& kernel = loaded.kernel;
  const int64_t tiles = ceil_div(products.rows, kernel.rows) * ceil_div(products.tokens, kernel.tokens);
  const int64_t slots = int64_t{launcher.multiprocessors} * loaded.resident;
  const int64_t rounds = ceil_div(products.columns, kernel.round_columns);
  const int64_t partial_bytes = products.tokens * round_up(products.rows, MmaTile::kRows) * 4;
  const int64_t most =
      tiles > kCounters ? 1 : std::min({int64_t{kMaxSplits}, rounds / 2, launcher.scratch_bytes / partial_bytes});
  // No split, and those that just fill the multiprocessors, or all of their slots once or twice.
  std::set<int64_t> options;
  for (const int64_t blocks : {tiles, int64_t{launcher.multiprocessors}, slots, 2 * slots}) {
    options.insert(std::max<int64_t>(1, std::min(blocks / tiles, most)));
  }
  for (const int64_t splits : options) {
    // Waves of blocks, each as long as its rounds and a few more for starting and merging, over the ideal.
    const double waves = ceil_div(tiles * splits, slots);
    const double length = ceil_div(rounds, splits) + (splits > 1 ? 3 : 1.5);
    const double ideal = static_cast<double>(tiles) * products.columns / kernel.round_columns / slots;
    guesses.push_back({{&kernel, static_cast<int>(splits)}, waves * length / ideal});
  }
}

std::vector<GemmChoice> Gemm::candidates(const GemmClass& products, const Launcher& launcher) const {
  std::vector<Guess> guesses;
  guess_large(products, launcher, guesses);
  const bool large_alone = !guesses.empty() && products.tokens >= kLargeAloneFromTokens;
  const bool narrow = is_narrow(products);
  const int64_t block_tokens = std::max<int64_t>(products.tokens, MmaTile::kColumns);
  for (const Loaded& loaded : kernels_.at({products.bits, products.group})) {
    const int tokens = loaded.kernel.tokens;
    const bool suits = tokens >= std::min<int64_t>(block_tokens, 64) || (narrow && tokens == kStreamingTokens);
    if (suits && tokens <= block_tokens && !large_alone) guess_splits(loaded, products, launcher, guesses);
  }
  if (kArch == 90 && products.bits != Dense::kBits) {
    const bool streams_better = products.tokens < kStreamingTokens || narrow;
    guesses.push_back({{nullptr, 1, 0, pipelined_tokens_for(products.tokens)}, streams_better ? INFINITY : 0});
  }
  std::stable_sort(guesses.begin(), guesses.end(), [](const Guess& a, const Guess& b) { return a.cost < b.cost; });
  std::vector<GemmChoice> choices;
  for (const Guess& guess : guesses) choices.push_back(guess.choice);
  return choices;
}

void Gemm::launch(const Linear& op, const Launcher& launcher) {
  const GemmClass products(op);
  if (!chosen_.count(products)) choose(products, candidates(products, launcher).front());
  launch(op, chosen_.at(products), launcher);
}

void Gemm::launch(const Linear& op, const GemmChoice& choice, const Launcher& launcher) {
  if (choice.large_rows) return launch_large(op, choice.large_rows, launcher);
  if constexpr (kArch == 90) {
    if (choice.pipelined_tokens) return launch_pipelined(op, choice.pipelined_tokens, launcher);
  }
  const GemmKernel& kernel = *choice.kernel;
  const dim3 grid(ceil_div(op.x.rows, kernel.tokens), ceil_div(op.matrix->shape.rows, kernel.rows), choice.splits);
  launcher.early(kernel.name.c_str(), kernel.function, grid, kernel.threads, kernel.shared_bytes,
                 Product(op, launcher));
}

}  // namespace turbo::cuda
