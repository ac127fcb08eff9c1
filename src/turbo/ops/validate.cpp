#include "turbo/ops/validate.h"

#include <cmath>

#include "turbo/core/error.h"
#include "turbo/ops/experts.h"

namespace turbo {
namespace {

constexpr int64_t kAlignment = 16;

enum class Layout {
  contiguous,
  strided,
  logits,    // strided, with rows that may start anywhere
  anywhere,  // likewise, and so may the first
};

class Validator {
 public:
  Validator(const char* op, const Footprint& footprint, const OpLimits& limits)
      : op_(op), footprint_(footprint), act_(footprint.activation), limits_(limits) {}

  void operator()(const BeginStep& op) const {
    batch(op.batch);
    records<SlotState>("slots", op.slots, op.slots.rows);
    round(op.round);
  }

  void operator()(const CopyBlocks& op) const {
    multiple_of_8("block size", op.pool.columns);
    tensor("pool", op.pool, DType::f16, op.pool.rows, op.pool.columns);
    within("copies", op.copies.rows, op.pool.rows - 1);
    records<BlockCopy>("copies", op.copies, op.copies.rows);
  }

  void operator()(const Embed& op) const {
    const MatrixShape& shape = matrix("table", op.table);
    within("tokens", op.ids.rows, limits_.tokens);
    tensor("ids", op.ids, DType::i32, op.ids.rows, 1);
    tensor("out", op.out, DType::f32, op.ids.rows, shape.columns);
  }

  void operator()(const RmsNorm& op) const {
    const int64_t width = op.x.columns, count = op.rows ? op.rows.rows : op.x.rows;
    within("rows", count, limits_.tokens);
    multiple_of_8("width", width);
    tensor("x", op.x, DType::f32, op.x.rows, width);
    if (op.rows) tensor("rows", op.rows, DType::i32, count, 1);
    tensor("weight", op.weight, DType::f32, 1, width);
    epsilon(op.epsilon);
    tensor("out", op.out, act_, count, width);
  }

  void operator()(const GatherColumns& op) const {
    const int64_t tokens = op.x.rows, count = op.columns.columns;
    within("tokens", tokens, limits_.tokens);
    multiple_of_8("count of columns", count);
    tensor("x", op.x, act_, tokens, op.x.columns);
    tensor("columns", op.columns, DType::i32, 1, count);
    tensor("out", op.out, act_, tokens, count);
  }

  void operator()(const Linear& op) const {
    const MatrixShape& shape = matrix("matrix", op.matrix);
    const int64_t tokens = op.x.rows;
    within("tokens", tokens, limits_.tokens);
    within("columns", shape.columns, limits_.matrix_columns);
    if (shape.format.quantized()) within("quantised weights", shape.rows * shape.columns, limits_.quantized_elements);
    tensor("x", op.x, act_, tokens, shape.columns);
    power_of_two("input_scale", op.input_scale);
    power_of_two("output_scale", op.output_scale);

    if (op.epilogue == Epilogue::swiglu) {
      check(shape.rows % 2 == 0, "expected an even number of rows for swiglu, found ", shape.rows);
      tensor("out", op.out, act_, tokens, shape.rows / 2, Layout::strided);
    } else if (op.epilogue == Epilogue::store && op.out.dtype == DType::f32) {
      tensor("out", op.out, DType::f32, tokens, shape.rows, Layout::logits);
    } else {
      tensor("out", op.out, op.epilogue == Epilogue::add ? DType::f32 : act_, tokens, shape.rows, Layout::strided);
    }
  }

  void operator()(const MixExperts& op) const {
    const MatrixShape &gate_up = matrix("gate_up", op.gate_up), &down = matrix("down", op.down);
    const int64_t tokens = op.x.rows, experts = op.scores.columns, hidden = gate_up.columns, width = down.columns;
    within("tokens", tokens, limits_.tokens);
    within("experts", experts, kMaxExperts);
    within("chosen experts", op.chosen, std::min(experts, limits_.chosen_experts));
    within("inputs", hidden, limits_.expert_inputs);
    within("hidden units", width, limits_.expert_width);
    check(gate_up.rows == experts * expert_stride(2 * width), "gate_up: expected ", experts * expert_stride(2 * width),
          " rows, found ", gate_up.rows);
    check(down.rows == experts * expert_stride(hidden), "down: expected ", experts * expert_stride(hidden),
          " rows, found ", down.rows);
    tensor("x", op.x, act_, tokens, hidden);
    tensor("scores", op.scores, DType::f32, tokens, experts, Layout::logits);
    if (op.shared) {
      tensor("shared", op.shared, DType::f32, tokens, hidden, Layout::strided);
      tensor("shared_score", op.shared_score, DType::f32, tokens, 1, Layout::anywhere);
    }
    check(op.epilogue == Epilogue::add || op.epilogue == Epilogue::store, "expected an epilogue that adds or stores");
    power_of_two("hidden_scale", op.hidden_scale);
    power_of_two("output_scale", op.output_scale);
    tensor("out", op.out, op.epilogue == Epilogue::add ? DType::f32 : act_, tokens, hidden);
  }

  void operator()(const Scale& op) const {
    const int64_t rows = op.x.rows, columns = op.x.columns;
    within("rows", rows, limits_.tokens);
    within("columns", columns, 1 << 24);
    tensor("x", op.x, op.x.dtype == DType::f32 ? DType::f32 : act_, rows, columns, Layout::anywhere);
    power_of_two("factor", op.factor);
    tensor("out", op.out, DType::f32, rows, columns, Layout::anywhere);
  }

  void operator()(const RopeAndCache& op) const {
    const int64_t tokens = batch(op.batch), heads = op.heads, head_dim = op.cache.head_dim;
    cache(op.cache, op.heads);
    tensor("qkv", op.qkv, act_, tokens, (heads + 2 * op.cache.kv_heads) * head_dim, Layout::strided);
    if (op.q_norm) tensor("q_norm", op.q_norm, DType::f32, 1, head_dim);
    if (op.k_norm) tensor("k_norm", op.k_norm, DType::f32, 1, head_dim);
    epsilon(op.epsilon);
    check(op.frequencies.columns <= head_dim / 2, "expected at most ", head_dim / 2, " frequencies, found ",
          op.frequencies.columns);
    tensor("frequencies", op.frequencies, DType::f32, 1, op.frequencies.columns);
    if (op.batch.rope_shifts) tensor("rope_shifts", op.batch.rope_shifts, DType::i32, tokens, kRopeAxes);
    positive("rope_scale", op.rope_scale);
    tensor("queries", op.queries, act_, tokens, heads * op.cache.stored_dim);
  }

  void operator()(const Attention& op) const {
    (*this)(static_cast<const RopeAndCache&>(op));
    const int64_t tokens = op.qkv.rows, width = op.heads * op.cache.head_dim;
    positive("scale", op.scale);
    check(op.window >= 0, "expected a window of 0 or more, found ", op.window);
    if (op.gate) tensor("gate", op.gate, act_, tokens, width, Layout::strided);
    tensor("out", op.out, act_, tokens, width);
  }

  void operator()(const DeltaNet& op) const {
    const int64_t tokens = batch(op.batch);
    const DeltaNetShape& shape = op.shape;
    within("value heads", shape.value_heads, limits_.recurrent_heads);
    check(shape.key_heads >= 1 && shape.value_heads % shape.key_heads == 0,
          "expected a number of key heads that divides ", shape.value_heads, ", found ", shape.key_heads);
    for (const int dim : {shape.key_dim, shape.value_dim}) {
      multiple_of_8("size of head", dim);
      within("dimensions a head", dim, kMaxDeltaNetDim);
    }
    within("tokens a decoding sequence, for the room in its state", op.batch.width,
           std::min(shape.drafts, kMaxDrafts) + 1);
    tensor("inputs", op.inputs, act_, tokens, shape.input_width());
    tensor("convolution", op.convolution, DType::f32, kConvolutionTaps, shape.channels());
    tensor("log_rates", op.log_rates, DType::f32, 1, shape.value_heads);
    tensor("step_biases", op.step_biases, DType::f32, 1, shape.value_heads);
    tensor("norm", op.norm, DType::f32, 1, shape.value_dim);
    epsilon(op.epsilon);
    state(op.state, shape.state_units(), op.batch);
    tensor("out", op.out, act_, tokens, shape.value_width());
  }

  void operator()(const Sample& op) const {
    const int64_t rows = op.logits.rows, vocabulary = op.logits.columns;
    within("rows", rows, limits_.sequences);
    within("logits a row", vocabulary, limits_.vocabulary);
    within("tokens below token_limit", op.token_limit, vocabulary);
    tensor("logits", op.logits, DType::f32, rows, vocabulary, Layout::logits);
    records<SampleRow>("rows", op.rows, rows);
    records<TokenBias>("biases", op.biases, op.biases.rows);
    tensor("masks", op.masks, DType::i32, op.masks.rows, mask_words(op.token_limit));
    records<BatchSequence>("sequences", op.sequences, op.sequences.rows);
    records<SlotState>("slots", op.slots, op.slots.rows);
    tensor("counts", op.counts, DType::u16, op.slots.rows, vocabulary);
    records<TokenLogprob>("chosen", op.chosen, rows);
    tensor("best", op.best, DType::i32, rows, kMaxLogprobs * kRecordColumns<TokenLogprob>);
    tensor("token_ids", op.token_ids, DType::i32, op.token_ids.rows, 1);
    round(op.round);
  }

  void operator()(const Accept& op) const {
    within("rows", op.rows.rows, limits_.sequences);
    records<SampleRow>("rows", op.rows, op.rows.rows);
    records<TokenLogprob>("chosen", op.chosen, op.rows.rows);
    records<BatchSequence>("sequences", op.sequences, op.sequences.rows);
    tensor("token_ids", op.token_ids, DType::i32, op.token_ids.rows, 1);
    records<SlotState>("slots", op.slots, op.slots.rows);
    if (op.counts) tensor("counts", op.counts, DType::u16, op.slots.rows, op.counts.columns);
    if (op.next_ids) tensor("next_ids", op.next_ids, DType::i32, op.token_ids.rows, 1);
    if (op.last_tokens) tensor("last_tokens", op.last_tokens, DType::i32, op.sequences.rows, 1);
    round(op.round);
  }

  void operator()(const CutPatches& op) const {
    const int64_t rows = op.patches.rows, hidden = op.residual.columns, patch = op.patch;
    const int64_t tiles = tiles_reached(op.grid, op.first_row, rows);
    within("pixels a side", patch, kMaxPatchSide);
    within("positions a side", op.side, kMaxPositionSide);
    multiple_of_8("width", hidden);
    tensor("pixels", op.pixels, DType::u8, std::max(op.pixels.rows, tiles * op.grid.height * patch),
           op.grid.width * patch * kColours);
    tensor("positions", op.positions, DType::f32, op.side * op.side, hidden);
    if (op.grid.class_token) tensor("class_token", op.class_token, DType::f32, 1, hidden);
    tensor("patches", op.patches, act_, rows, round_up(kColours * patch * patch, 8));
    tensor("residual", op.residual, DType::f32, rows, hidden);
  }

  void operator()(const AddAndNorm& op) const {
    const int64_t rows = op.x.rows, width = op.x.columns;
    within("rows", rows, INT32_MAX);
    multiple_of_8("width", width);
    tensor("residual", op.residual, DType::f32, rows, width);
    tensor("x", op.x, act_, rows, width);
    power_of_two("factor", op.factor);
    if (op.gains) tensor("gains", op.gains, DType::f32, 1, width);
    tensor("weight", op.weight, DType::f32, 1, width);
    if (op.bias) tensor("bias", op.bias, DType::f32, 1, width);
    epsilon(op.epsilon);
  }

  void operator()(const PatchRope& op) const {
    const int64_t rows = op.queries.rows, width = op.queries.columns, head_dim = patch_head_dim(width, op.heads);
    tiles_reached(op.grid, op.first_row, rows);
    tensor("queries", op.queries, act_, rows, width, Layout::strided);
    tensor("keys", op.keys, act_, rows, width, Layout::strided);
    if (op.q_norm || op.k_norm) {
      tensor("q_norm", op.q_norm, DType::f32, 1, width);
      tensor("k_norm", op.k_norm, DType::f32, 1, width);
    }
    epsilon(op.epsilon);
    if (!op.frequencies) return;
    tensor("frequencies", op.frequencies, DType::f32, 1, head_dim / 4);
    check(!op.grid.class_token, "a class token has no position to turn by");
  }

  void operator()(const PatchAttention& op) const {
    const int64_t rows = op.queries.rows, width = op.queries.columns, keys = op.keys.rows;
    patch_head_dim(width, op.heads);
    within("queries", rows, limits_.tokens);
    within("keys", keys, INT32_MAX);
    check(op.tiles >= 1 && rows % op.tiles == 0 && keys % op.tiles == 0, "expected a number of tiles that divides ",
          rows, " queries and ", keys, " keys, found ", op.tiles);
    tensor("queries", op.queries, act_, rows, width, Layout::strided);
    tensor("keys", op.keys, act_, keys, width, Layout::strided);
    tensor("values", op.values, act_, keys, width, Layout::strided);
    positive("scale", op.scale);
    tensor("out", op.out, act_, rows, width);
  }

 private:
  // The parts are only joined on failure, so they must be plain values.
  template <class... Parts>
  void check(bool condition, const Parts&... parts) const {
    if (!condition) fail(op_, ": ", parts...);
  }

  void within(const char* what, int64_t count, int64_t limit) const {
    check(count >= 1 && count <= limit, "expected 1 to ", limit, " ", what, ", found ", count);
  }

  void multiple_of_8(const char* what, int64_t value) const {
    check(value > 0 && value % 8 == 0, "expected a ", what, " that is a positive multiple of 8, found ", value);
  }

  void positive(const char* what, float value) const {
    check(std::isfinite(value) && value > 0, "expected a positive ", what, ", found ", value);
  }

  void power_of_two(const char* what, float value) const {
    int exponent = 0;
    check(std::frexp(value, &exponent) == 0.5f, "expected a power of two for ", what, ", found ", value);
  }

  void epsilon(float value) const {
    check(std::isfinite(value) && value >= 0, "expected an epsilon of 0 or more, found ", value);
  }

  void round(int value) const {
    check(value >= kNoRound && value < kMaxDrafts, "expected a round below ", kMaxDrafts, ", found ", value);
  }

  void tensor(const char* role, const Tensor& found, DType dtype, int64_t rows, int64_t columns,
              Layout layout = Layout::contiguous) const {
    const Tensor expected = Tensor::host(nullptr, dtype, rows, columns);
    check(static_cast<bool>(found), role, ": expected ", expected, ", found nothing");
    check(found.dtype == dtype && found.rows == rows && found.columns == columns, role, ": expected ", expected,
          ", found ", found);
    const auto address = reinterpret_cast<uintptr_t>(found.data);
    const int64_t alignment = is_float(dtype) && layout != Layout::anywhere ? kAlignment : size_of(dtype);
    check(address % alignment == 0, role, ": expected a start on ", alignment, " bytes, found one ",
          address % alignment, " past that");
    if (rows <= 1) return;
    const bool dense = layout == Layout::contiguous;
    check(dense ? found.stride == columns : found.stride >= columns, role, ": expected a stride of ",
          dense ? "" : "at least ", columns, ", found ", found.stride);
    check(layout == Layout::logits || found.stride * size_of(dtype) % alignment == 0, role,
          ": expected rows that start on ", alignment, " bytes, found a stride of ", found.stride, " ", dtype);
  }

  template <class Record>
  void records(const char* role, const Tensor& found, int64_t count) const {
    tensor(role, found, DType::i32, count, kRecordColumns<Record>);
  }

  const MatrixShape& matrix(const char* role, const Matrix* found) const {
    check(found && *found->storage, role, ": expected a matrix, found nothing");
    tensor(role, *found->storage, DType::u8, 1, footprint_.matrix_bytes(found->shape));
    return found->shape;
  }

  // Returns the number of tokens.
  int64_t batch(const Batch& found) const {
    const int64_t sequences = found.sequences.rows, tokens = found.token_ids.rows;
    within("sequences", sequences, limits_.sequences);
    within("tokens", tokens, limits_.tokens);
    records<BatchSequence>("sequences", found.sequences, sequences);
    tensor("pages", found.pages, DType::i32, found.pages.rows, 1);
    tensor("token_ids", found.token_ids, DType::i32, tokens, 1);
    tensor("positions", found.positions, DType::i32, tokens, 1);
    tensor("cache_rows", found.cache_rows, DType::i32, tokens, 1);
    const int64_t others = sequences - found.decoding;
    check(found.decoding >= 0 && others >= 0, "expected 0 to ", sequences, " decoding sequences, found ",
          found.decoding);
    within("tokens a decoding sequence", found.width, others == 0 ? kMaxDrafts + 1 : 1);
    check(tokens >= sequences && tokens <= found.decoding * found.width + others * found.longest, found.decoding,
          " decoding sequences and ", others, " of 1 to ", found.longest, " tokens cannot make ", tokens, " tokens");
    return tokens;
  }

  void cache(const KvCache& found, int heads) const {
    within("heads", heads, limits_.heads);
    check(found.kv_heads >= 1 && heads % found.kv_heads == 0, "expected a number of KV heads that divides ", heads,
          ", found ", found.kv_heads);
    multiple_of_8("head_dim", found.head_dim);
    within("dimensions a head", found.head_dim, std::min<int64_t>(limits_.head_dim, kMaxHeadDim));
    check(found.bits == 16 || found.bits == 8 || found.bits == 4, "expected a cache of 16, 8 or 4 bits, found ",
          found.bits);
    const int stored_dim = footprint_.stored_dim(found.head_dim, found.bits);
    check(found.stored_dim == stored_dim, "expected a stored_dim of ", stored_dim, ", found ", found.stored_dim);
    tensor("cache", found.pages, DType::f16, found.pages.rows, kv_page_elements(found.kv_heads, stored_dim, found.bits),
           Layout::strided);
  }

  void state(const StateCache& found, int units, const Batch& batch) const {
    const Tensor &pool = found.pool, &table = batch.states;
    tensor("pool", pool, DType::f16, pool.rows, pool.columns, Layout::strided);
    tensor("states", table, DType::i32, batch.sequences.rows, table.columns);
    const int64_t held = table.columns * (pool.columns * size_of(pool.dtype) / kStateUnitBytes);
    check(found.first_unit >= 0 && found.first_unit + units <= held, "expected units of state within the ", held,
          " that a sequence's blocks hold, found ", units, " from ", found.first_unit);
  }

  // Returns how many tiles there are up to the last of these rows.
  int64_t tiles_reached(const PatchGrid& grid, int64_t first_row, int64_t rows) const {
    within("patches a tile", int64_t{grid.height} * grid.width, kMaxPatches);
    check(grid.height > 0 && grid.merge > 0 && grid.height % grid.merge == 0 && grid.width % grid.merge == 0,
          "expected a merge that divides ", grid.width, "x", grid.height, " patches, found ", grid.merge);
    check(first_row >= 0, "expected a first_row of 0 or more, found ", first_row);
    within("rows", rows, INT32_MAX - first_row);
    return ceil_div(first_row + rows, grid.tile_rows());
  }

  int64_t patch_head_dim(int64_t width, int heads) const {
    check(heads >= 1 && width % heads == 0, "expected a number of heads that divides ", width, ", found ", heads);
    multiple_of_8("head_dim", width / heads);
    within("dimensions a head", width / heads, kMaxPatchHeadDim);
    return width / heads;
  }

  const char* op_;
  const Footprint& footprint_;
  DType act_;
  const OpLimits& limits_;
};

}  // namespace

void validate(const Op& op, const Footprint& footprint, const OpLimits& limits) {
  std::visit(Validator(name_of(op), footprint, limits), op);
}

}  // namespace turbo
