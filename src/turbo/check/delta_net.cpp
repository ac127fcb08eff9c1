#include "turbo/check/delta_net.h"

#include <algorithm>

#include "turbo/check/compare.h"
#include "turbo/check/step.h"

namespace turbo::check {
namespace {

constexpr int kOtherUnits = 5;  // of other layers, on each side
constexpr int kSpareBlocks = 2;
constexpr int kSpareFloats = 12;  // at the end of each block

// Queries lean towards their keys. Otherwise a sequence's first read-out could be next to nothing, and its norm would
// magnify every rounding.
void lean_queries(float* channels, const DeltaNetShape& shape) {
  for (int i = 0; i < shape.key_width(); ++i) channels[i] = 0.3f * channels[i] + channels[shape.key(0) + i];
}

}  // namespace

std::vector<DeltaNetCase> delta_net_cases() {
  constexpr DeltaNetShape kOneHead{1, 1, 128, 128};
  return {
      {"decode", {2, 6, 128, 128}, {{1, kPadding, 1}, {1, kPadding, 0}, {1, 0, 1}, {1, kPadding, 1}, {1, 0, 1}}},
      {"decode_narrow_heads", {3, 3, 24, 40}, {{1, 1}, {1, 1}, {1, 1}, {1, 1}, {1, 1}}, 1},
      {"chunk_edges", kOneHead, {{63, 64, 65, 2}, {1, 1, 64, 129}, {1, 1, 1, 1}}},
      {"shared_keys", {2, 6, 128, 128}, {{70}, {3}, {1}}, 1000},
      {"narrow_heads", {3, 6, 24, 40}, {{1, 70, 0}, {1, 1, 2}, {66, 5, 1}, {1, 1, 1}}, 1},
      {"smallest_heads", {1, 2, 8, 8}, {{9}, {1}, {2}}, 3},
      {"short_steps", {1, 2, 64, 128}, {{kPadding, 2, 1}, {0, 2, 1}, {kPadding, 1, 2}, {0, 2, 3}, {0, 1, 1}}},
      {"two_rounds", {1, 2, 32, 32}, {{1, 5, 1100, 3}, {1, 1, 1, 1}}},
      {"many_sequences", {1, 1, 16, 16}, {std::vector(19, 3), std::vector(19, 1)}},
      {"values_beyond_fp16", kOneHead, {{130}, {1}, {5}}, 37, 36000},
      {"values_below_epsilon", kOneHead, {{70}, {1}}, 37, 0.01f},
      {"no_decay", kOneHead, {{200}, {1}}, 37, 1, -30},
      {"rates_beyond_fp16", {1, 2, 128, 32}, {{70}, {1}}, 37, 1, 14},
      {"mixed_decays", {1, 3, 128, 32}, {{130}, {1}}, 37, 1, 1},
      {"one_token_repeated", kOneHead, {{150}, {1}}, 37, 1, -6, true},
      {"drafts",
       {2, 6, 128, 128, 3},
       {{1, 1, 1}, {4, kPadding, 2}, {4, 1, 4}, {1, 3, 4}, {4, 0, 1}, {1, 1, 1}},
       37,
       1,
       -3,
       false,
       {3, 0, 2, 1}},
      {"most_drafts",
       {1, 2, 24, 40, kMaxDrafts},
       {{70}, {8}, {8}, {5}, {1}, {8}, {2}},
       1,
       1,
       -3,
       false,
       {7, 3, 0, 6, 1}},
  };
}

DeltaNetCheck::DeltaNetCheck(const DeltaNetCase& spec)
    : spec_(spec), state_blocks_(ceil_div(spec.shape.state_units() + 2 * kOtherUnits, spec.block_units)) {
  const DeltaNetShape& shape = spec.shape;
  Random random("weights");
  convolution_ = random.values(kConvolutionTaps * shape.channels(), 0.6f);
  for (int tap = 0; tap < kConvolutionTaps; ++tap) lean_queries(&convolution_[tap * shape.channels()], shape);
  for (int head = 0; head < shape.value_heads; ++head) {
    log_rates_.push_back(spec.log_rate + random.between(-1.5f, 1.5f));
  }
  step_biases_ = random.values(shape.value_heads);
  for (int i = 0; i < shape.value_dim; ++i) norm_.push_back(random.between(0.5f, 1.5f));

  std::vector<SlotState> slots(spec.steps.front().size());
  blocks_ = random.permutation(slots.size() * state_blocks_ + kSpareBlocks);
  for (const std::vector<int>& counts : spec.steps) add_step(counts, slots);
  expected_ = compute(*open_reference(limits()));
  magnifications_ = magnifications();
}

void DeltaNetCheck::add_step(const std::vector<int>& counts, std::vector<SlotState>& slots) {
  const int longest = *std::max_element(counts.begin(), counts.end());
  const bool drafting = longest > 1 && longest <= 1 + spec_.shape.drafts;
  const int right = drafting ? spec_.right.at(drafting_steps_++) : 0;
  Step& step = steps_.emplace_back();
  step.first_token = inputs_.size() / spec_.shape.input_width();
  for (int32_t sequence = 0; sequence < static_cast<int32_t>(counts.size()); ++sequence) {
    if (counts[sequence] == 0) continue;
    const bool padding = counts[sequence] == kPadding;
    SlotState& slot = slots[sequence];
    const int32_t tokens = padding ? 1 : counts[sequence], start = padding ? 0 : slot.length;
    const int32_t drafts = drafting ? tokens - 1 : 0, accepted = std::min(drafts, right);
    const int32_t end = start + tokens - drafts + accepted;
    step.sequences.push_back({padding ? kPadding : sequence, step.tokens, tokens, start, 0, drafts, slot.accepted});
    step.tokens += tokens;
    for (int block = 0; block < state_blocks_; ++block) {
      step.states.push_back(padding ? blocks_.back() : blocks_[sequence * state_blocks_ + block]);
    }
    for (int position = start; position < start + tokens; ++position) {
      const std::vector<float> input = input_of(sequence, spec_.repeated ? 0 : position < end ? position : -position);
      inputs_.insert(inputs_.end(), input.begin(), input.end());
    }
    if (!padding) slot = {end, 0, accepted};
  }
}

// A token's input does not depend on how the steps are cut.
std::vector<float> DeltaNetCheck::input_of(int sequence, int position) const {
  const DeltaNetShape& shape = spec_.shape;
  std::vector<float> input = Random(concat(sequence, " ", position)).values(shape.input_width());
  lean_queries(input.data(), shape);
  for (int i = shape.value(0); i < shape.channels(); ++i) input[i] *= spec_.value_size;
  for (int head = 0; head < shape.value_heads; ++head) input[shape.decay(head)] *= 3;
  std::fill(input.begin() + shape.decay(shape.value_heads), input.end(), NAN);
  return rounded(input);
}

OpLimits DeltaNetCheck::limits() const {
  OpLimits limits;
  for (const Step& step : steps_) limits.tokens = std::max<int64_t>(limits.tokens, step.tokens);
  limits.sequences = spec_.steps.front().size();
  limits.recurrent_heads = spec_.shape.value_heads;
  return limits;
}

std::vector<float> DeltaNetCheck::compute(Backend& backend, float epsilon) const {
  Rig rig(backend);
  DeltaNet op;
  op.shape = spec_.shape;
  op.convolution = rig.floats("convolution", DType::f32, kConvolutionTaps, convolution_);
  op.log_rates = rig.floats("log_rates", DType::f32, 1, log_rates_);
  op.step_biases = rig.floats("step_biases", DType::f32, 1, step_biases_);
  op.norm = rig.floats("norm", DType::f32, 1, norm_);
  op.epsilon = epsilon;
  const int64_t block_floats = spec_.block_units * kStateUnit + kSpareFloats;
  op.state = {rig.blank("pool", DType::f16, blocks_.size(), 2 * block_floats), kOtherUnits};
  const int64_t tokens = inputs_.size() / op.shape.input_width();
  const Tensor inputs = rig.floats("inputs", rig.act(), tokens, inputs_);
  const Tensor out = rig.blank("out", rig.act(), tokens, op.shape.value_width());
  for (const Step& step : steps_) {
    op.batch = make_batch(rig, step.sequences, {0}, std::vector<int32_t>(step.tokens));
    op.batch.states = rig.records("states", step.states).view(DType::i32, step.sequences.size(), state_blocks_);
    op.inputs = inputs.slice_rows(step.first_token, step.tokens);
    op.out = out.slice_rows(step.first_token, step.tokens);
    rig.run(op);
  }
  check_untouched(rig, op.state.pool);
  return rig.read_floats(out);
}

void DeltaNetCheck::check_untouched(Rig& rig, const Tensor& pool) const {
  const std::vector<uint32_t> words = rig.read<uint32_t>(pool);
  const int block_words = words.size() / blocks_.size(), blocks = blocks_.size();
  for (int index = 0; index < blocks; ++index) {
    for (int word = 0; word < block_words; ++word) {
      const int unit = index % state_blocks_ * spec_.block_units + word / kStateUnit - kOtherUnits;
      const bool own = index < blocks - kSpareBlocks && word < block_words - kSpareFloats && unit >= 0 &&
                       unit < spec_.shape.state_units();
      if (own || words[blocks_[index] * block_words + word] == 0xffffffff) continue;
      fail<Mismatch>("word ", word, " of block ", blocks_[index],
                     " was written, and belongs to another layer or sequence");
    }
  }
}

// What a value is multiplied by after the norm.
double DeltaNetCheck::gain(int64_t token, int64_t column) const {
  const double gate = inputs_[token * spec_.shape.input_width() + spec_.shape.gate(0) + column];
  return norm_[column % spec_.shape.value_dim] * gate / (1 + std::exp(-gate));
}

// A read-out whose terms cancel is smaller than its head's usual one, but its errors are not, and the norm magnifies
// them by that ratio. A huge epsilon turns the norm into a constant, which shows the sizes.
std::vector<double> DeltaNetCheck::magnifications() const {
  const DeltaNetShape& shape = spec_.shape;
  const std::vector<float> unnormed = compute(*open_reference(limits()), 1e20f);
  const int64_t size = unnormed.size(), width = shape.value_width();
  std::vector<double> squares(size / shape.value_dim), usual(shape.value_heads);
  for (int64_t i = 0; i < size; ++i) {
    const double read = unnormed[i] == 0 ? 0 : unnormed[i] / gain(i / width, i % width);
    squares[i / shape.value_dim] += read * read;
    usual[i % width / shape.value_dim] += read * read / (size / width);
  }
  for (size_t i = 0; i < squares.size(); ++i) {
    squares[i] = squares[i] == 0 ? 0 : std::sqrt(std::max(usual[i % usual.size()] / squares[i], 1.0));
  }
  return squares;
}

double DeltaNetCheck::run(Backend& backend) const {
  const DeltaNetShape& shape = spec_.shape;
  const DType act = backend.footprint().activation;
  // The relative error of a read-out. In fp32, the roundings of a sum over the keys, of a token's few dozen other
  // operations, and of the state at each token add up in quadrature. The chunked form rounds eight operands to fp16.
  const int64_t tokens = inputs_.size() / shape.input_width();
  const auto prefills = [&](const auto& counts) {
    return *std::max_element(counts.begin(), counts.end()) > 1 + shape.drafts;
  };
  const bool chunked = act == DType::f16 && std::any_of(spec_.steps.begin(), spec_.steps.end(), prefills);
  const double deviation =
      chunked ? kUnitF16 * std::sqrt(8 / 3.0) : kUnitF32 * std::sqrt(shape.key_dim + 64.0 + tokens);
  // The norm leaves a head a size of 1, so that and the value's own size each bring that error.
  return compare("out", compute(backend), expected_, shape.value_width(), [&](int64_t token, int64_t column) {
    const int64_t index = token * shape.value_width() + column;
    const double size = std::abs(gain(token, column)) + std::abs(expected_[index]);
    return 6 * deviation * magnifications_[index / shape.value_dim] * size + rounding_error(expected_[index], act);
  });
}

}  // namespace turbo::check
