#include "turbo/backends/cpu/kernels/entries.h"
#include "turbo/backends/cpu/kernels/product.h"

namespace turbo::cpu::TURBO_KERNEL_ISA {
namespace {

constexpr int64_t kHalfBytes = 2;

// The part of `range` among the `count` positions from `first`, counted from there.
Range clip(Range range, int first, int count) {
  return {larger(range.begin - first, 0), smaller(range.end - first, count)};
}

bool empty(Range range) { return range.begin >= range.end; }

const uint8_t* keys_of(const AttentionBlock& block, int position) {
  return reinterpret_cast<const uint8_t*>(block.tiles + block.page_table[position / kPageTokens] * block.page_stride);
}

// Scores whole panels of keys, so some lanes come from unwritten cache. They stay in their lanes until `softmax`.
void score_page(const AttentionBlock& block, int first, Range seen, int64_t prefetch, float* scores) {
  const int panel = seen.begin / kPanelRows;
  const int64_t panel_bytes = block.dim * kPanelRows * kHalfBytes;
  multiply<F16>({block.queries, block.dim, block.count, scores + panel * kPanelRows, kSpanTokens, false},
                {keys_of(block, first) + panel * panel_bytes, panel_bytes, (seen.end - 1) / kPanelRows + 1 - panel,
                 block.dim, prefetch, nullptr});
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

// A weight of 0 would not hide a NaN, so only queries that see the same part of the page go together.
void gather_page(const AttentionBlock& block, int first, int64_t prefetch, const float* weights, float* sums) {
  const uint8_t* values = keys_of(block, first) + kPageTokens * block.dim * kHalfBytes;
  for (int query = 0, next = 0; query < block.count; query = next) {
    const Range seen = clip(block.visible[query], first, kPageTokens);
    for (next = query + 1; next < block.count; ++next) {
      const Range other = clip(block.visible[next], first, kPageTokens);
      if (other.begin != seen.begin || other.end != seen.end) break;
    }
    if (empty(seen)) continue;
    multiply<F16>({weights + query * kSpanTokens + seen.begin, kSpanTokens, next - query, sums + query * block.dim,
                   block.dim, true},
                  {values + seen.begin * kPanelRows * kHalfBytes, kPageTokens * kPanelRows * kHalfBytes,
                   block.dim / kPanelRows, seen.end - seen.begin, prefetch, nullptr});
  }
}

}  // namespace

void attend(const AttentionBlock& block, int span, SoftmaxState* states, float* sums) {
  alignas(64) float scores[kBlockQueries * kSpanTokens];
  const int origin = span * kSpanTokens;
  const Range any{block.visible[0].begin, block.visible[block.count - 1].end};
  // Calls visit(offset, seen, prefetch) for each page of the span that some query sees.
  const auto for_each_page = [&](auto visit) {
    for (int offset = 0; offset < kSpanTokens; offset += kPageTokens) {
      const int first = origin + offset, next = first + kPageTokens;
      const Range seen = clip(any, first, kPageTokens);
      if (!empty(seen)) visit(offset, seen, next < any.end ? keys_of(block, next) - keys_of(block, first) : 0);
    }
  };

  for_each_page([&](int offset, Range seen, int64_t prefetch) {
    score_page(block, origin + offset, seen, prefetch, scores + offset);
  });
  for (int query = 0; query < block.count; ++query) {
    states[query] = softmax(scores + query * kSpanTokens, clip(block.visible[query], origin, kSpanTokens), block.scale);
  }
  std::memset(sums, 0, block.count * block.dim * sizeof(float));
  for_each_page([&](int offset, Range, int64_t prefetch) {
    gather_page(block, origin + offset, prefetch, scores + offset, sums);
  });
}

}  // namespace turbo::cpu::TURBO_KERNEL_ISA
