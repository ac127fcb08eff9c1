// A task lays out each span of one head's keys and values as fp32 pages, and its queries attend to those as they would
// to the cache. So a query's result depends on no other.
#include <algorithm>

#include "turbo/backends/cpu/launch.h"
#include "turbo/backends/cpu/softmax.h"
#include "turbo/core/math.h"

namespace turbo::cpu {
namespace {

// Enough queries that laying out a span costs little beside attending to it.
constexpr int kTaskBlocks = 11;
constexpr int kSpanPages = kSpanTokens / kPageTokens;

class Span {
 public:
  Span(int head_dim, float scale) : head_dim_(head_dim), dim_(round_up(head_dim, kPanelRows)) {
    for (int page = 0; page < kSpanPages; ++page) page_table_[page] = page;
    std::fill_n(pages_, 2 * kSpanTokens * dim_, 0.f);
    const int64_t tile_bytes = kPageTokens * dim_ * sizeof(float);
    block_.dim = dim_;
    block_.bits = 32;
    block_.scale = scale;
    block_.page_table = page_table_;
    block_.tiles = reinterpret_cast<const uint8_t*>(pages_);
    block_.page_bytes = 2 * tile_bytes;
    block_.tile_bytes = tile_bytes;
  }

  int dim() const { return dim_; }

  // Both are [at most kSpanTokens, head_dim].
  void lay_out(const Tensor& keys, const Tensor& values) {
    for (int token = 0; token < keys.rows; ++token) {
      const int offset = token % kPageTokens;
      float* page = pages_ + token / kPageTokens * 2 * kPageTokens * dim_;
      float* key = page + offset / kPanelRows * dim_ * kPanelRows + offset % kPanelRows;
      float* value = page + kPageTokens * dim_ + offset * kPanelRows;
      const float *from_key = keys.row<float>(token), *from_value = values.row<float>(token);
      for (int d = 0; d < head_dim_; ++d) key[d * kPanelRows] = from_key[d];
      for (int d = 0; d < head_dim_; d += 8) {
        std::copy_n(from_value + d, 8, value + d / kPanelRows * kPageTokens * kPanelRows + d % kPanelRows);
      }
    }
    std::fill_n(block_.visible, kBlockQueries, Range{0, static_cast<int>(keys.rows)});
  }

  // queries: [at most kBlockQueries, head_dim]
  const AttentionBlock& seen_by(const Tensor& queries) {
    block_.count = static_cast<int>(queries.rows);
    for (int i = 0; i < block_.count; ++i) std::copy_n(queries.row<float>(i), head_dim_, block_.queries[i]);
    return block_;
  }

 private:
  int head_dim_, dim_;
  int32_t page_table_[kSpanPages];
  AttentionBlock block_{};
  alignas(64) float pages_[2 * kSpanTokens * kMaxPatchHeadDim];
};

// All four are one head's, of one tile.
void attend(const Kernels& kernels, const Tensor& queries, const Tensor& keys, const Tensor& values, float scale,
            const Tensor& out) {
  const int head_dim = static_cast<int>(queries.columns),
            blocks = static_cast<int>(ceil_div(queries.rows, kBlockQueries));
  const auto part = [](const Tensor& table, int64_t index, int64_t rows) {
    return table.slice_rows(index * rows, std::min(rows, table.rows - index * rows));
  };
  Span span(head_dim, scale);
  RunningSoftmax<kMaxPatchHeadDim> gathered[kTaskBlocks];
  for (int block = 0; block < blocks; ++block)
    gathered[block].start(part(queries, block, kBlockQueries).rows, span.dim());
  for (int64_t index = 0; index < ceil_div(keys.rows, kSpanTokens); ++index) {
    span.lay_out(part(keys, index, kSpanTokens), part(values, index, kSpanTokens));
    for (int block = 0; block < blocks; ++block) {
      gathered[block].attend(kernels, span.seen_by(part(queries, block, kBlockQueries)), 0);
    }
  }
  for (int row = 0; row < out.rows; ++row) {
    gathered[row / kBlockQueries].write(row % kBlockQueries, head_dim, out.row<float>(row));
  }
}

}  // namespace

void launch(const Resources& cpu, const PatchAttention& op) {
  const int64_t head_dim = op.out.columns / op.heads, queries = op.out.rows / op.tiles, keys = op.keys.rows / op.tiles;
  const int64_t parts = ceil_div(queries, kTaskBlocks * kBlockQueries), part_rows = ceil_div(queries, parts);
  cpu.pool.run(op.tiles * op.heads * parts, [&](int64_t task) {
    const int64_t tile = task / parts / op.heads, head = task / parts % op.heads;
    const int64_t first = task % parts * part_rows, count = std::min(part_rows, queries - first);
    const auto view = [&](const Tensor& table, int64_t first_row, int64_t rows) {
      return table.slice_rows(first_row, rows).slice_columns(head * head_dim, head_dim);
    };
    attend(cpu.kernels, view(op.queries, tile * queries + first, count), view(op.keys, tile * keys, keys),
           view(op.values, tile * keys, keys), op.scale, view(op.out, tile * queries + first, count));
  });
}

}  // namespace turbo::cpu
