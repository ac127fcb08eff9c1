// A query's result is the softmax of each span that it sees, merged from first to last. Which queries share a block,
// and which thread takes a span, changes nothing in that.
#include <algorithm>

#include "turbo/backends/cpu/launch.h"
#include "turbo/backends/cpu/softmax.h"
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
    block_.tile_bytes = kv_page_elements(1, block_.dim, block_.bits) / 2 * sizeof(uint16_t);
    block_.tiles = op.cache.pages.as<uint8_t>() + 2 * kv_head_ * block_.tile_bytes;
    block_.page_bytes = op.cache.pages.stride * sizeof(uint16_t);
    for (int i = 0; i < block_.count; ++i) {
      block_.visible[i] = visible_from(op, sequence.start + token(i));
      const float* query = op.queries.row<float>(sequence.first_token + token(i)) + head(i) * block_.dim;
      std::copy_n(query, block_.dim, block_.queries[i]);
    }
    gathered.start(block_.count, block_.dim);
  }

  const AttentionBlock& block() const { return block_; }
  // Of its first query, among all of the sequence's.
  int64_t number() const { return int64_t{kv_head_} * sequence_.token_count * group_ + first_; }
  Range spans() const {
    if (sequence_.slot == kPadding) return {0, 0};
    return spans_of({block_.visible[0].begin, block_.visible[block_.count - 1].end});
  }

  void write_out() const {
    const int head_dim = op_.cache.head_dim;
    for (int i = 0; i < block_.count; ++i) {
      float* out = op_.out.row<float>(sequence_.first_token + token(i)) + head(i) * head_dim;
      gathered.write(i, head_dim, out);
      if (block_.bits != 16) rotate_head(out, head_dim);
    }
  }

  RunningSoftmax<kMaxHeadDim> gathered;

 private:
  int head(int query) const { return kv_head_ * group_ + (first_ + query) % group_; }
  int token(int query) const { return (first_ + query) / group_; }

  const Attention& op_;
  const BatchSequence& sequence_;
  int group_;
  int kv_head_;
  int first_;
  AttentionBlock block_;
};

// Neighbouring sequences of the batch, whose blocks are tasks of one loop.
struct Group {
  Group(const Attention& op, int64_t first, int64_t sequences)
      : begin(op.batch.sequences.as<BatchSequence>() + first), count(sequences) {
    for (const BatchSequence* sequence = begin; sequence != begin + count; ++sequence) {
      const Range spans = spans_of({visible_from(op, sequence->start).begin, sequence->start + sequence->token_count});
      tokens = std::max<int64_t>(tokens, sequence->token_count);
      depth = std::max<int64_t>(depth, spans.end - spans.begin);
    }
    blocks = Queries::blocks(op, tokens);
  }

  const BatchSequence* begin;
  int64_t count;
  int64_t tokens = 0, depth = 0, blocks = 0;  // the most of any one; `depth` is in spans
};

// Calls visit(sequence, queries, part) for each of the `parts` of each block.
template <class Visit>
void for_each_block(ThreadPool& pool, const Attention& op, const Group& group, int64_t parts, const Visit& visit) {
  pool.run(group.count * group.blocks * parts, [&](int64_t task) {
    const int64_t sequence = task / parts / group.blocks, block = task / parts % group.blocks;
    if (block >= Queries::blocks(op, group.begin[sequence].token_count)) return;
    Queries queries(op, group.begin[sequence], block);
    visit(sequence, queries, static_cast<int>(task % parts));
  });
}

void attend_by_block(const Resources& cpu, const Attention& op, const Group& group) {
  for_each_block(cpu.pool, op, group, 1, [&](int64_t, Queries& queries, int) {
    const Range spans = queries.spans();
    for (int span = spans.begin; span < spans.end; ++span) queries.gathered.attend(cpu.kernels, queries.block(), span);
    queries.write_out();
  });
}

void attend_by_span(const Resources& cpu, const Attention& op, const Group& group) {
  const int64_t rows = group.tokens * op.heads, dim = op.cache.stored_dim;
  float* sums = cpu.scratch.as<float>();  // [count, depth, rows, dim], and then the states
  auto* states = reinterpret_cast<SoftmaxState*>(sums + group.count * group.depth * rows * dim);
  const auto place = [&](int64_t sequence, const Queries& queries, int part) {
    return (sequence * group.depth + part) * rows + queries.number();
  };

  for_each_block(cpu.pool, op, group, group.depth, [&](int64_t sequence, const Queries& queries, int part) {
    const int64_t at = place(sequence, queries, part);
    const int span = queries.spans().begin + part;
    if (span < queries.spans().end) cpu.kernels.attend(queries.block(), span, states + at, sums + at * dim);
  });
  for_each_block(cpu.pool, op, group, 1, [&](int64_t sequence, Queries& queries, int) {
    for (int part = 0; part < queries.spans().end - queries.spans().begin; ++part) {
      const int64_t at = place(sequence, queries, part);
      queries.gathered.merge(states + at, sums + at * dim);
    }
    queries.write_out();
  });
}

void attend(const Resources& cpu, const Attention& op, const Group& group) {
  const int threads = cpu.pool.threads();
  const bool few_blocks = threads > 1 && group.count * group.blocks < kTasksPerThread * threads;
  const int64_t bytes = group.count * group.depth * group.tokens * op.heads * span_bytes(op.cache.stored_dim);
  if (few_blocks && group.depth > 1 && bytes <= cpu.scratch.bytes()) {
    attend_by_span(cpu, op, group);
  } else {
    attend_by_block(cpu, op, group);
  }
}

}  // namespace

void launch(const Resources& cpu, const Attention& op) {
  launch(cpu, static_cast<const RopeAndCache&>(op));
  if (op.batch.decoding > 0) attend(cpu, op, {op, 0, op.batch.decoding});
  for (int64_t index = op.batch.decoding; index < op.batch.sequences.rows; ++index) attend(cpu, op, {op, index, 1});
  if (!op.gate) return;
  for_each_token(cpu.pool, op.out.rows, [&](int64_t row) {
    cpu.kernels.sigmoid_gate(op.gate.row<float>(row), op.out.row<float>(row), op.out.columns);
  });
}

}  // namespace turbo::cpu
