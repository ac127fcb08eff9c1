#include "turbo/backends/cpu/kernels/entries.h"
#include "turbo/backends/cpu/kernels/functions.h"
#include "turbo/backends/cpu/kernels/kv_tiles.h"
#include "turbo/backends/cpu/kernels/product.h"

namespace turbo::cpu::TURBO_KERNEL_ISA {
namespace {

static_assert(kMaxHeadDim <= kInputFloats && kSpanTokens <= kInputFloats, "queries and weights are rows of a product");

// The part of `range` among the `count` positions from `first`, counted from there.
Range clip(Range range, int first, int count) {
  return {larger(range.begin - first, 0), smaller(range.end - first, count)};
}

bool empty(Range range) { return range.begin >= range.end; }

const uint8_t* keys_of(const AttentionBlock& block, int position) {
  return block.tiles + block.page_table[position / kPageTokens] * block.page_bytes;
}

const uint8_t* values_of(const AttentionBlock& block, int position) {
  return keys_of(block, position) + block.tile_bytes;
}

// A page's keys or values as a product reads them, and what to prefetch meanwhile.
struct Tile {
  const uint8_t* data;
  const uint8_t* upcoming;
};

// Makes the tokens `seen` of a stored tile readable as `Weights`, until the next call.
template <int Bits>
struct ExpandingReader {
  using Weights = F32;

  Tile keys(Tile stored, int dim, Range seen) {
    QuantizedTile<Bits>{stored.data, stored.upcoming, dim}.expand_keys(seen, wide);
    return expanded();
  }
  Tile values(Tile stored, int dim, Range seen) {
    QuantizedTile<Bits>{stored.data, stored.upcoming, dim}.expand_values(seen, wide);
    return expanded();
  }
  Tile expanded() const { return {reinterpret_cast<const uint8_t*>(wide), reinterpret_cast<const uint8_t*>(wide)}; }

  alignas(64) float wide[kPageTokens * kMaxHeadDim];
};

template <class Floating>
struct DirectReader {
  using Weights = Floating;

  Tile keys(Tile stored, int, Range) { return stored; }
  Tile values(Tile stored, int, Range) { return stored; }
};

// Scores whole panels of keys, so some lanes come from unwritten cache. They stay in their lanes until `softmax`.
template <class Weights>
void score_page(const AttentionBlock& block, Tile keys, Range seen, float* scores) {
  const int panel = seen.begin / kPanelRows;
  const int64_t panel_bytes = block.dim * kPanelRows * Weights::kUnitBytes;
  multiply<Weights>(
      {block.queries[0], block.count, scores + panel * kPanelRows, kInputFloats, false},
      {keys.data + panel * panel_bytes, panel_bytes, (seen.end - 1) / kPanelRows + 1 - panel, block.dim, nullptr},
      {keys.upcoming, panel_bytes, panel_bytes});
}

// Turns one query's scores into weights. A position's lane is fixed, so the order of the total's terms is too.
SoftmaxState softmax(float* scores, Range visible, float scale) {
  if (empty(visible)) return {-kInfinity, 0};
  const int begin = visible.begin / kLanes * kLanes;
  Floats peaks = broadcast(-kInfinity);
  for (int i = begin; i < visible.end; i += kLanes) {
    const Ints positions = count_from(i);
    const Ints inside = (positions >= visible.begin) & (positions < visible.end);
    const Floats scaled = inside ? load(scores + i) * scale : broadcast(-kInfinity);
    store(scores + i, scaled);
    peaks = larger(peaks, scaled);
  }
  const float peak = largest_lane(peaks);
  Floats totals{};
  for (int i = begin; i < visible.end; i += kLanes) {
    const Floats weights = exp_negative(load(scores + i) - peak);
    store(scores + i, weights);
    totals += weights;
  }
  return {peak, sum_of_lanes(totals)};
}

// A weight of 0 would not hide a NaN, so each query takes just the values that it sees, in order: those before the
// ones that all see, then those with the others, then the rest.
template <class Weights>
void gather_page(const AttentionBlock& block, int first, Tile values, const float* weights, float* sums) {
  constexpr int64_t kTokenBytes = kPanelRows * Weights::kUnitBytes, kPanelBytes = kPageTokens * kTokenBytes;
  const auto gather = [&](int query, int count, Range tokens) {
    if (empty(tokens)) return;
    multiply<Weights>(
        {weights + query * kInputFloats + tokens.begin, count, sums + query * block.dim, block.dim, true},
        {values.data + tokens.begin * kTokenBytes, kPanelBytes, block.dim / kPanelRows, tokens.end - tokens.begin,
         nullptr},
        {values.upcoming + tokens.begin * kTokenBytes, kPanelBytes, (tokens.end - tokens.begin) * kTokenBytes});
  };
  // Calls visit(query, count, tokens) for each run of queries that see the same.
  const auto for_each_run = [&](auto visit) {
    for (int query = 0, next = 0; query < block.count; query = next) {
      const Range seen = block.visible[query];
      while (next < block.count && block.visible[next].begin == seen.begin && block.visible[next].end == seen.end)
        ++next;
      visit(query, next - query, clip(seen, first, kPageTokens));
    }
  };
  const Range common = clip({block.visible[block.count - 1].begin, block.visible[0].end}, first, kPageTokens);
  if (empty(common)) return for_each_run(gather);
  if (common.begin > 0) {
    for_each_run([&](int query, int count, Range seen) { gather(query, count, {seen.begin, common.begin}); });
  }
  gather(0, block.count, common);
  if (common.end < kPageTokens) {
    for_each_run([&](int query, int count, Range seen) { gather(query, count, {common.end, seen.end}); });
  }
}

template <class Reader>
void attend_span(const AttentionBlock& block, int span, SoftmaxState* states, float* sums) {
  using Weights = typename Reader::Weights;
  Reader reader;
  alignas(64) float scores[kBlockQueries * kInputFloats];
  const int origin = span * kSpanTokens;
  const int last = block.visible[block.count - 1].end - 1;
  const Range any = clip({block.visible[0].begin, last + 1}, origin, kSpanTokens);
  const int begin = any.begin / kPageTokens * kPageTokens;

  for (int offset = begin; offset < any.end; offset += kPageTokens) {
    const int next = offset + kPageTokens;
    const uint8_t* upcoming = next < any.end ? keys_of(block, origin + next) : values_of(block, origin + begin);
    const Range seen = clip(any, offset, kPageTokens);
    const Tile keys = reader.keys({keys_of(block, origin + offset), upcoming}, block.dim, seen);
    score_page<Weights>(block, keys, seen, scores + offset);
  }
  for (int query = 0; query < block.count; ++query) {
    states[query] =
        softmax(scores + query * kInputFloats, clip(block.visible[query], origin, kSpanTokens), block.scale);
  }
  std::memset(sums, 0, block.count * block.dim * sizeof(float));
  for (int offset = begin; offset < any.end; offset += kPageTokens) {
    const int next = offset + kPageTokens;
    const uint8_t* upcoming =
        next < any.end ? values_of(block, origin + next) : keys_of(block, smaller(origin + next, last));
    const Range seen = clip(any, offset, kPageTokens);
    const Tile values = reader.values({values_of(block, origin + offset), upcoming}, block.dim, seen);
    gather_page<Weights>(block, origin + offset, values, scores + offset, sums);
  }
}

}  // namespace

void attend(const AttentionBlock& block, int span, SoftmaxState* states, float* sums) {
  switch (block.bits) {
    case 32: return attend_span<DirectReader<F32>>(block, span, states, sums);
    case 16: return attend_span<DirectReader<F16>>(block, span, states, sums);
    case 8: return attend_span<ExpandingReader<8>>(block, span, states, sums);
    default: return attend_span<ExpandingReader<4>>(block, span, states, sums);
  }
}

}  // namespace turbo::cpu::TURBO_KERNEL_ISA
