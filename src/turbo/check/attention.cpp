#include "turbo/check/attention.h"

#include <algorithm>

#include "turbo/check/compare.h"
#include "turbo/check/step.h"

namespace turbo::check {
namespace {

constexpr int kPoolMargin = 128;  // columns of other layers, on each side
constexpr int kSparePages = 2;
// Of a longer history, only the last few pages are written, and the rest of its table repeats the first of those.
constexpr int kLongestWritten = 8192;
constexpr float kHugeQuery = 256, kHugeKey = 288;

// Cuts each head short, or widens it with zeros.
std::vector<float> resized(const std::vector<float>& heads, size_t from_dim, size_t to_dim) {
  std::vector<float> result(heads.size() / from_dim * to_dim);
  for (size_t head = 0; head < heads.size() / from_dim; ++head) {
    std::copy_n(&heads[head * from_dim], std::min(from_dim, to_dim), &result[head * to_dim]);
  }
  return result;
}

}  // namespace

std::vector<double> head_sizes(const std::vector<float>& heads, size_t head_dim) {
  std::vector<double> sizes(heads.size() / head_dim);
  for (size_t i = 0; i < heads.size(); ++i) sizes[i / head_dim] += double{heads[i]} * heads[i] / head_dim;
  for (double& size : sizes) size = std::sqrt(size);
  return sizes;
}

AttentionCheck::AttentionCheck(const AttentionCase& spec) : spec_(spec) {
  Random random(spec.name);
  const std::vector<int32_t> slots = random.permutation(spec.turns.size());
  for (size_t i = 0; i < slots.size(); ++i) add_turn(spec.turns[i], slots[i], random);
  page_count_ += kSparePages;
  const std::vector<int32_t> shuffled = random.permutation(page_count_);
  for (int32_t& page : pages_) page = shuffled[page];

  for (int i = 0; i < spec.head_dim && spec.qk_norm; ++i) {
    q_norm_.push_back(random.between(0.5f, 1.5f));
    k_norm_.push_back(random.between(0.5f, 1.5f));
  }
  const int pairs = spec.frequencies > 0 ? spec.frequencies : spec.head_dim / 2;
  for (int i = 0; i < pairs; ++i) frequencies_.push_back(std::pow(1e4f, -static_cast<float>(i) / pairs));
  if (spec.unturned) std::fill(frequencies_.begin(), frequencies_.end(), 0.f);
  expected_ = compute(*open_reference(limits()));
  expected_.queries =
      resized(expected_.queries, reference_footprint().stored_dim(spec.head_dim, spec.bits), spec.head_dim);
}

void AttentionCheck::add_turn(const Turn& turn, int32_t slot, Random& random) {
  if (turn.history == kPadding) return add_sequence(step_, {kPadding, 0, 1, 0, 0}, random);
  const int32_t first_page = pages_.size();
  const int repeated = turn.history > kLongestWritten ? turn.history / kPageTokens - 5 : 0;
  pages_.insert(pages_.end(), repeated, page_count_);
  for (int page = repeated; page * kPageTokens < turn.history + turn.tokens; ++page) pages_.push_back(page_count_++);
  const int first = repeated * kPageTokens;
  if (turn.history > 0) add_sequence(history_, {slot, 0, turn.history - first, first, first_page}, random);
  add_sequence(step_, {slot, 0, turn.tokens, turn.history, first_page, spec_.drafts ? turn.tokens - 1 : 0}, random);
}

void AttentionCheck::add_sequence(Step& step, BatchSequence sequence, Random& random) const {
  sequence.first_token = step.tokens;
  step.sequences.push_back(sequence);
  step.tokens += sequence.token_count;
  for (int token = 0; token < sequence.token_count; ++token) {
    for (int head = 0; head < spec_.heads + 2 * spec_.kv_heads; ++head) {
      const bool is_value = head >= spec_.heads + spec_.kv_heads;
      const float deviation = spec_.qk_norm && !is_value ? std::exp2(random.between(-9, 9)) : 1;
      std::vector<float> values = rounded(random.values(spec_.head_dim, deviation));
      if (spec_.huge_products && !is_value) values.back() = head < spec_.heads ? kHugeQuery : kHugeKey;
      step.inputs.insert(step.inputs.end(), values.begin(), values.end());
    }
    if (spec_.gated) {
      const std::vector<float> gate = rounded(random.values(spec_.heads * spec_.head_dim, 3));
      step.inputs.insert(step.inputs.end(), gate.begin(), gate.end());
    }
    for (int axis = 0; axis < kRopeAxes && spec_.multimodal; ++axis) {
      step.rope_shifts.push_back(-random.below(sequence.start + token + 1));
    }
  }
}

OpLimits AttentionCheck::limits() const {
  OpLimits limits;
  limits.tokens = std::max(history_.tokens, step_.tokens);
  limits.sequences = spec_.turns.size();
  for (const Turn& turn : spec_.turns) limits.context = std::max<int64_t>(limits.context, turn.history + turn.tokens);
  limits.heads = spec_.heads;
  limits.head_dim = spec_.head_dim;
  return limits;
}

float AttentionCheck::scale() const { return spec_.sharpness / std::sqrt(static_cast<float>(spec_.head_dim)); }

// [tokens, heads * head_dim]
std::vector<double> AttentionCheck::gate_factors() const {
  const size_t width = spec_.heads * spec_.head_dim, input_width = step_.inputs.size() / step_.tokens;
  std::vector<double> factors(step_.tokens * width, 1);
  for (size_t i = 0; i < factors.size() && spec_.gated; ++i) {
    factors[i] = 1 / (1 + std::exp(-double{step_.inputs[(i / width + 1) * input_width - width + i % width]}));
  }
  return factors;
}

Attention AttentionCheck::op_for(Rig& rig, const Step& step, const KvCache& cache) const {
  Attention op;
  op.batch = make_batch(rig, step.sequences, pages_, std::vector<int32_t>(step.tokens));
  rig.run(BeginStep{op.batch, rig.records("slots", std::vector<SlotState>(spec_.turns.size()))});

  const Tensor inputs = rig.floats("inputs", rig.act(), step.tokens, step.inputs);
  const int width = spec_.heads * spec_.head_dim;
  op.qkv = inputs.slice_columns(0, width + 2 * spec_.kv_heads * spec_.head_dim);
  if (spec_.gated) op.gate = inputs.slice_columns(op.qkv.columns, width);
  op.heads = spec_.heads;
  if (spec_.qk_norm) {
    op.q_norm = rig.floats("q_norm", DType::f32, 1, q_norm_);
    op.k_norm = rig.floats("k_norm", DType::f32, 1, k_norm_);
    op.epsilon = 1e-6f;
  }
  op.frequencies = rig.floats("frequencies", DType::f32, 1, frequencies_);
  if (spec_.multimodal) {
    op.sections = {static_cast<int>(frequencies_.size() / 3), static_cast<int>(frequencies_.size() / 6)};
    op.batch.rope_shifts = rig.records("rope_shifts", step.rope_shifts).view(DType::i32, step.tokens, kRopeAxes);
  }
  op.rope_scale = spec_.rope_scale;
  op.cache = cache;
  op.queries = rig.blank("queries", rig.act(), step.tokens, spec_.heads * cache.stored_dim);
  op.scale = scale();
  op.window = spec_.window;
  return op;
}

AttentionCheck::Results AttentionCheck::compute(Backend& backend) const {
  Rig rig(backend);
  const int stored_dim = backend.footprint().stored_dim(spec_.head_dim, spec_.bits);
  const int64_t page_elements = kv_page_elements(spec_.kv_heads, stored_dim, spec_.bits);
  const Tensor pool = rig.blank("pool", DType::f16, page_count_, page_elements + 2 * kPoolMargin);
  const KvCache cache{pool.slice_columns(kPoolMargin, page_elements), spec_.kv_heads, spec_.head_dim, stored_dim,
                      spec_.bits};
  if (history_.tokens > 0) rig.run(RopeAndCache(op_for(rig, history_, cache)));
  Attention op = op_for(rig, step_, cache);
  op.out = rig.blank("out", rig.act(), step_.tokens, spec_.heads * spec_.head_dim);
  rig.run(op);
  // Last, so that Attention had to write its own keys and values.
  op.queries = rig.blank("queries", rig.act(), op.queries.rows, op.queries.columns);
  rig.run(RopeAndCache(op));
  const Results results{rig.read_floats(op.queries), rig.read_floats(op.out)};
  check_untouched(rig, pool);
  return results;
}

void AttentionCheck::check_untouched(Rig& rig, const Tensor& pool) const {
  const std::vector<uint16_t> elements = rig.read<uint16_t>(pool);
  for (int32_t page = 0; page < page_count_; ++page) {
    const bool in_use = std::find(pages_.begin(), pages_.end(), page) != pages_.end();
    for (int64_t column = 0; column < pool.columns; ++column) {
      if (in_use && column == kPoolMargin) column = pool.columns - kPoolMargin;
      require<Mismatch>(elements[page * pool.columns + column] == 0xffff, "column ", column, " of page ", page,
                        " was written, and belongs to another layer or sequence");
    }
  }
}

double AttentionCheck::compare_queries(const std::vector<float>& found, int stored_dim, DType act) const {
  const std::vector<float> expected = resized(expected_.queries, spec_.head_dim, stored_dim);
  const std::vector<double> sizes = head_sizes(expected_.queries, spec_.head_dim);
  return compare("RopeAndCache's queries, a row for each token and head", found, expected, stored_dim,
                 [&](int64_t head, int64_t i) {
                   if (i >= spec_.head_dim || sizes[head] == 0) return 0.0;
                   // An fp32 norm, sine, cosine and rotation are each good to about 8 units, and a pair is at most 4
                   // times the head's size.
                   return (spec_.bits == 16 ? 3 : 4) * 8 * 4 * kUnitF32 * sizes[head] +
                          rounding_error(expected[head * stored_dim + i], act);
                 });
}

double AttentionCheck::compare_out(const std::vector<float>& found, DType act) const {
  // The relative error of a key's weight p: from its rounding to fp16, from the query's, from a key that was rounded
  // the other way, and from the fp32 score's last place.
  const double scores = spec_.sharpness * spec_.rope_scale * spec_.rope_scale;
  const double offset = spec_.huge_products ? scale() * kHugeQuery * kHugeKey : 0;
  double weight_error = kUnitF16 * (1 + scores) + 4 * kUnitF32 * offset;
  if (spec_.bits != 16) {
    // An expanded value and the rotated output are each rounded to fp16 too, which counts as much.
    weight_error += 2 * kUnitF16;
    // A key that was rounded the other way may get other codes. Two roundings differ by step / sqrt(6), and a step is a
    // group's peak, about sqrt(6) times its size, over 2^(bits - 1).
    if (!spec_.unturned || spec_.qk_norm || spec_.rope_scale != 1) weight_error += scores / (1 << (spec_.bits - 1));
  }
  // The values are independent with deviation 1, so these errors add up to weight_error * sqrt(sum p^2), and that
  // root is the size of the head's output. A factor of 6 leaves more than 10 deviations of room.
  const std::vector<double> factors = gate_factors();
  std::vector<float> ungated = expected_.out;
  for (size_t i = 0; i < ungated.size(); ++i) ungated[i] = static_cast<float>(ungated[i] / factors[i]);
  const std::vector<double> sizes = head_sizes(ungated, spec_.head_dim);
  return compare("Attention's out, a row for each token and head", found, expected_.out, spec_.head_dim,
                 [&](int64_t head, int64_t i) {
                   const int64_t at = head * spec_.head_dim + i;
                   const double rounding = rounding_error(expected_.out[at], act);
                   return sizes[head] == 0 ? 0 : 6 * weight_error * sizes[head] * factors[at] + rounding;
                 });
}

double AttentionCheck::run(Backend& backend) const {
  const Footprint footprint = backend.footprint();
  const Results found = compute(backend);
  const double share =
      compare_queries(found.queries, footprint.stored_dim(spec_.head_dim, spec_.bits), footprint.activation);
  return std::max(share, compare_out(found.out, footprint.activation));
}

}  // namespace turbo::check
