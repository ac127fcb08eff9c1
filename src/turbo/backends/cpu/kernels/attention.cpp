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

const uint8_t* values_of(const AttentionBlock& block, int position) {
  return keys_of(block, position) + kPageTokens * block.dim * kHalfBytes;
}

// Scores whole panels of keys, so some lanes come from unwritten cache. They stay in their lanes until `softmax`.
void score_page(const AttentionBlock& block, int first, Range seen, const uint8_t* upcoming, float* scores) {
  const int panel = seen.begin / kPanelRows;
  const int64_t panel_bytes = block.dim * kPanelRows * kHalfBytes;
  multiply<F16>({block.queries, block.dim, block.count, scores + panel * kPanelRows, kSpanTokens, false},
                {keys_of(block, first) + panel * panel_bytes, panel_bytes, (seen.end - 1) / kPanelRows + 1 - panel,
                 block.dim, upcoming, nullptr});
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
void gather_page(const AttentionBlock& block, int first, const uint8_t* upcoming, const float* weights, float* sums) {
  const uint8_t* values = values_of(block, first);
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
                   block.dim / kPanelRows, seen.end - seen.begin, upcoming, nullptr});
  }
}

}  // namespace

void attend(const AttentionBlock& block, int span, SoftmaxState* states, float* sums) {
  alignas(64) float scores[kBlockQueries * kSpanTokens];
  const int origin = span * kSpanTokens;
  const int last = block.visible[block.count - 1].end - 1;
  const Range any = clip({block.visible[0].begin, last + 1}, origin, kSpanTokens);
  const int begin = any.begin / kPageTokens * kPageTokens;

  for (int offset = begin; offset < any.end; offset += kPageTokens) {
    const int next = offset + kPageTokens;
    const uint8_t* upcoming = next < any.end ? keys_of(block, origin + next) : values_of(block, origin + begin);
    score_page(block, origin + offset, clip(any, offset, kPageTokens), upcoming, scores + offset);
  }
  for (int query = 0; query < block.count; ++query) {
    states[query] = softmax(scores + query * kSpanTokens, clip(block.visible[query], origin, kSpanTokens), block.scale);
  }
  std::memset(sums, 0, block.count * block.dim * sizeof(float));
  for (int offset = begin; offset < any.end; offset += kPageTokens) {
    const int next = offset + kPageTokens;
    const uint8_t* upcoming =
        next < any.end ? values_of(block, origin + next) : keys_of(block, smaller(origin + next, last));
    gather_page(block, origin + offset, upcoming, scores + offset, sums);
  }
}

}  // namespace turbo::cpu::TURBO_KERNEL_ISA
