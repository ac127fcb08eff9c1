// What every kind of mixer and feed-forward is built from, and runs with.
#pragma once

#include <algorithm>
#include <functional>

#include "turbo/models/spec.h"
#include "turbo/models/weight_store.h"
#include "turbo/ops/ops.h"

namespace turbo {

// What running a decoder takes besides its weights. Each sublayer raises these to its own needs as it is built.
struct Needs {
  int64_t hidden = 0;  // the widths of Activations
  int64_t inner_width = 0;
  int64_t query_width = 0;
  int64_t gathered_width = 0;
  int64_t drafting_width = 0;
  int64_t logit_columns = 0;  // the most of the vocabulary that any rank computes
  int64_t page_elements = 0;  // fp16 values in a page of the cache, over all layers
  int64_t state_units = 0;    // in one sequence's recurrent state, over all layers; the same on every rank
  OpLimits limits;            // those that follow from the model alone
};

// The fp16 values in a block of the pool: a page, padded if `state_blocks` of those would not hold a state. Only a
// stage of a pipeline pads, since it shares that number with the others and may have few attention layers, or none.
inline int64_t block_elements(const Needs& needs, int state_blocks) {
  const int64_t units = state_blocks > 0 ? ceil_div(needs.state_units, state_blocks) : 0;
  return std::max(needs.page_elements, units * kStateUnitBytes / size_of(DType::f16));
}

inline void raise_to(int64_t& value, int64_t least) { value = std::max(value, least); }

struct Builder {
  const ModelSpec& model;
  Shard shard;
  Footprint footprint;
  WeightStore& weights;
  Needs& needs;
  Tensor rope_frequencies;
  int kv_bits = 16;
  int drafts = 0;  // the most that a step verifies for a sequence
};

// Buffers that all layers share. Each has a row for every token of the largest step.
struct Activations {
  Tensor residual;  // [tokens, hidden] f32
  Tensor normed;    // [tokens, hidden] act: a sublayer's input, and once that is spent, this rank's term of its output
  Tensor inner;     // act: a sublayer's own
  Tensor queries;   // act: likewise
  Tensor gathered;  // act: a projection's reordered input
  Tensor drafting{};  // [tokens, hidden] f32: the MTP head's residual
};

// The start of one of those buffers, as a contiguous table.
inline Tensor table_in(const Tensor& buffer, int64_t rows, int64_t columns) {
  return buffer.view(buffer.dtype, rows, columns);
}

// One batch's way through the model. The model only names its work, and these functions decide what becomes of it.
struct Pass {
  std::function<void(const Op&)> run;
  std::function<void(const Tensor&)> all_reduce;  // never called for a model of one rank
  Batch batch;
  Tensor cache;  // [pages, block_elements] f16
  Activations activations;
};

class Sublayer {
 public:
  virtual ~Sublayer() = default;
  // residual += f(x), for x [tokens, hidden] act.
  virtual void add_to(const Tensor& residual, const Tensor& x, const Pass& pass) const = 0;
  // Leaves in the pages what `add_to` would, and computes no output.
  virtual void remember(const Tensor& /*x*/, const Pass&) const {}
};

}  // namespace turbo
