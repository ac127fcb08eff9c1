// A query's result is the softmax of each span that it sees, merged from first to last. Which queries share a block,
// and which thread takes a span, changes nothing in that.
#include <algorithm>
#include <cmath>

#include "turbo/backends/cpu/launch.h"
#include "turbo/core/math.h"
#include "turbo/ops/kv_quantize.h"

namespace turbo::cpu {
namespace {

Range visible_from(const Attention& op, int position) {
  return {op.window > 0 ? std::max(position + 1 - op.window, 0) : 0, position + 1};
}

Range spans_of(Range positions) { return {positions.begin / kSpanTokens, ceil_div(positions.end, kSpanTokens)}; }

// One block of a sequence's queries, and what they have gathered so far.
// The queries of a KV head are numbered by token and then by head, so that a group reads its KV head together.
class Queries {
 public:
  static int64_t blocks(const Attention& op, int64_t tokens) {
    return op.cache.kv_heads * ceil_div(tokens * (op.heads / op.cache.kv_heads), kBlockQueries);
  }

  // A head's last tokens have the most to do, so they get the lowest `index`.
  Queries(const Attention& op, const BatchSequence& sequence, int64_t index)
      : op_(op), sequence_(sequence), group_(op.heads / op.cache.kv_heads) {
    const int64_t per_head = blocks(op, sequence.token_count) / op.cache.kv_heads;
    kv_head_ = static_cast<int>(index / per_head);
    first_ = static_cast<int>(per_head - 1 - index % per_head) * kBlockQueries;
    block_.count = std::min(kBlockQueries, sequence.token_count * group_ - first_);
    block_.dim = op.cache.stored_dim;
    block_.bits = op.cache.bits;
    block_.scale = op.scale;
    block_.page_table = op.batch.pages.as<int32_t>() + sequence.first_page;
    block_.tiles = op.cache.pages.as<uint16_t>() + kv_page_elements(kv_head_, block_.dim, block_.bits);
    block_.page_stride = op.cache.pages.stride;
    block_.tile_bytes = kv_page_elements(1, block_.dim, block_.bits) / 2 * sizeof(uint16_t);
    for (int i = 0; i < block_.count; ++i) {
      block_.visible[i] = visible_from(op, sequence.start + token(i));
      const float* query = op.queries.row<float>(sequence.first_token + token(i)) + head(i) * block_.dim;
      std::copy_n(query, block_.dim, block_.queries + i * block_.dim);
      states_[i] = {-INFINITY, 0};
    }
    std::fill_n(sums_, block_.count * block_.dim, 0.f);
  }

  const AttentionBlock& block() const { return block_; }
  int head(int query) const { return kv_head_ * group_ + (first_ + query) % group_; }
  Range spans() const {
    if (sequence_.slot == kPadding) return {0, 0};
    return spans_of({block_.visible[0].begin, block_.visible[block_.count - 1].end});
  }

  // Takes in the next span, as Kernels::attend left it.
  void merge(const SoftmaxState* states, const float* sums) {
    for (int i = 0; i < block_.count; ++i) {
      if (states[i].total == 0) continue;
      const float largest = std::max(states_[i].largest, states[i].largest);
      const float ours = std::exp(states_[i].largest - largest), theirs = std::exp(states[i].largest - largest);
      states_[i] = {largest, ours * states_[i].total + theirs * states[i].total};
      for (int d = i * block_.dim; d < (i + 1) * block_.dim; ++d) sums_[d] = ours * sums_[d] + theirs * sums[d];
    }
  }

  void write_out() const {
    const int head_dim = op_.cache.head_dim;
    for (int i = 0; i < block_.count; ++i) {
      float* out = op_.out.row<float>(sequence_.first_token + token(i)) + head(i) * head_dim;
      const float factor = sequence_.slot == kPadding ? 0 : 1 / states_[i].total;
      for (int d = 0; d < head_dim; ++d) out[d] = factor * sums_[i * block_.dim + d];
      if (block_.bits != 16) rotate_head(out, head_dim);
    }
  }

 private:
  int token(int query) const { return (first_ + query) / group_; }

  const Attention& op_;
  const BatchSequence& sequence_;
  int group_;
  int kv_head_;
  int first_;
  AttentionBlock block_;
  SoftmaxState states_[kBlockQueries];
  alignas(64) float sums_[kBlockQueries * kMaxHeadDim];  // [count, dim]
};

// A task for each block of `count` sequences, which have equally many tokens.
void attend_by_block(const Resources& cpu, const Attention& op, const BatchSequence* sequences, int64_t count) {
  const int64_t blocks = Queries::blocks(op, sequences->token_count);
  cpu.pool.run(count * blocks, [&](int64_t task) {
    Queries queries(op, sequences[task / blocks], task % blocks);
    SoftmaxState states[kBlockQueries];
    alignas(64) float sums[kBlockQueries * kMaxHeadDim];
    const Range spans = queries.spans();
    for (int span = spans.begin; span < spans.end; ++span) {
      cpu.kernels.attend(queries.block(), span, states, sums);
      queries.merge(states, sums);
    }
    queries.write_out();
  });
}

// A task for each span of the decoding sequences, which see at most `depth` spans.
void attend_by_span(const Resources& cpu, const Attention& op, int64_t depth) {
  const auto* sequences = op.batch.sequences.as<BatchSequence>();
  const int64_t blocks = Queries::blocks(op, 1), dim = op.cache.stored_dim;
  float* sums = cpu.scratch.as<float>();  // [decoding, depth, heads, dim], and then the states
  auto* states = reinterpret_cast<SoftmaxState*>(sums + op.batch.decoding * depth * op.heads * dim);
  const auto place = [&](int64_t sequence, const Queries& queries, int span) {
    return (sequence * depth + span - queries.spans().begin) * op.heads + queries.head(0);
  };

  cpu.pool.run(op.batch.decoding * depth * blocks, [&](int64_t task) {
    const int64_t sequence = task / (depth * blocks);
    const Queries queries(op, sequences[sequence], task % blocks);
    const int span = queries.spans().begin + static_cast<int>(task / blocks % depth);
    if (span >= queries.spans().end) return;
    const int64_t at = place(sequence, queries, span);
    cpu.kernels.attend(queries.block(), span, states + at, sums + at * dim);
  });
  cpu.pool.run(op.batch.decoding * blocks, [&](int64_t task) {
    Queries queries(op, sequences[task / blocks], task % blocks);
    for (int span = queries.spans().begin; span < queries.spans().end; ++span) {
      const int64_t at = place(task / blocks, queries, span);
      queries.merge(states + at, sums + at * dim);
    }
    queries.write_out();
  });
}

void attend_decoding(const Resources& cpu, const Attention& op) {
  const auto* sequences = op.batch.sequences.as<BatchSequence>();
  int64_t depth = 0;
  for (int index = 0; index < op.batch.decoding; ++index) {
    const Range spans = spans_of(visible_from(op, sequences[index].start));
    depth = std::max<int64_t>(depth, spans.end - spans.begin);
  }
  const int threads = cpu.pool.threads();
  const bool few_blocks = threads > 1 && op.batch.decoding * Queries::blocks(op, 1) < kTasksPerThread * threads;
  const int64_t bytes = op.batch.decoding * depth * op.heads * span_bytes(op.cache.stored_dim);
  if (few_blocks && depth > 1 && bytes <= cpu.scratch.bytes()) {
    attend_by_span(cpu, op, depth);
  } else {
    attend_by_block(cpu, op, sequences, op.batch.decoding);
  }
}

}  // namespace

void launch(const Resources& cpu, const Attention& op) {
  launch(cpu, static_cast<const RopeAndCache&>(op));
  const int single = op.batch.width == 1 ? op.batch.decoding : 0;
  if (single > 0) attend_decoding(cpu, op);
  for (int64_t index = single; index < op.batch.sequences.rows; ++index) {
    attend_by_block(cpu, op, op.batch.sequences.as<BatchSequence>() + index, 1);
  }
  if (!op.gate) return;
  cpu.pool.run(op.out.rows, [&](int64_t row) {
    cpu.kernels.sigmoid_gate(op.gate.row<float>(row), op.out.row<float>(row), op.out.columns);
  });
}

}  // namespace turbo::cpu
