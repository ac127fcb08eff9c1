#include "turbo/check/sample.h"

#include <algorithm>

#include "turbo/check/compare.h"
#include "turbo/check/random.h"

namespace turbo::check {
namespace {

constexpr float kBetweenRows = 1e30f;  // wins every race, if it is read

template <class T>
T pick(Random& random, std::initializer_list<T> choices) {
  return choices.begin()[random.below(choices.size())];
}

// Bell-shaped. Some rows are flat and some sharp, some lie far from 0, and every third is full of ties, -0 among them.
std::vector<float> random_logits(int vocabulary, int index, Random& random) {
  const float spread = pick(random, {0.05f, 1.0f, 2.0f, 5.0f}),
              offset = pick(random, {0.0f, 0.0f, -3.0f, 90.0f, -200.0f});
  std::vector<float> logits(vocabulary);
  for (float& logit : logits) {
    logit = spread * (random.between(-1, 1) + random.between(-1, 1) + random.between(-1, 1));
    if (index % 3 == 2) logit = std::round(2 * logit) / 2;
    if (offset != 0) logit += offset;
  }
  return logits;
}

// The best token and its rivals are the ones whose treatment shows.
std::vector<int32_t> contenders(const std::vector<float>& logits, size_t count, Random& random) {
  std::vector<int32_t> tokens = random.permutation(logits.size());
  count = std::min(count, tokens.size());
  std::partial_sort(tokens.begin(), tokens.begin() + count / 2, tokens.end(),
                    [&](int32_t a, int32_t b) { return logits[a] != logits[b] ? logits[a] > logits[b] : a < b; });
  tokens.resize(count);
  return tokens;
}

void add_penalties(Draw& draw, Random& random) {
  draw.row.repetition_penalty = pick(random, {1.0f, 1.1f, 2.0f, 0.5f});
  draw.row.presence_penalty = pick(random, {0.0f, 0.5f, -1.5f});
  draw.row.frequency_penalty = pick(random, {0.0f, 0.25f, 2.0f, -0x1p-12f});
  draw.counts.resize(draw.logits.size());
  for (const int32_t token : contenders(draw.logits, 40, random)) {
    draw.counts[token] =
        pick<uint16_t>(random, {0, 1, 3, kInPrompt, kInPrompt + 2, kCountMask, kInPrompt + kCountMask});
  }
}

void add_biases(Draw& draw, Random& random) {
  for (const int32_t token : contenders(draw.logits, pick(random, {2, 9, 300, kMaxTokenBiases}), random)) {
    const int32_t until = pick(random, {0, 0, draw.position, draw.position + 1});
    draw.biases.push_back({token, pick(random, {0.0f, -100.0f, -1.0f, 2.5f, 7.0f, -INFINITY}), until});
  }
}

// As grammars make them: from nearly every token down to a few, or none. Bits from token_limit on may be set too.
void add_mask(Draw& draw, int token_limit, Random& random) {
  draw.mask.resize(mask_words(token_limit));
  const int kind = random.below(4);
  for (uint32_t& word : draw.mask) {
    if (kind == 0) word = ~0u;
    if (kind == 1 || (kind == 2 && random.below(16) == 0)) word = random.bits();
  }
  for (const int32_t token : contenders(draw.logits, pick(random, {0, 1, 2, 7, 40}), random)) {
    if (token / kMaskWordBits < mask_words(token_limit)) {
      draw.mask[token / kMaskWordBits] ^= 1u << token % kMaskWordBits;
    }
  }
}

Draw random_draw(const SampleCase& spec, int index, Random& random) {
  const auto varies = [&](Focus focus) {
    return spec.focus == focus || (spec.focus >= Focus::everything && random.below(2) == 0);
  };
  Draw draw{random_logits(spec.vocabulary, index, random)};
  SampleRow& row = draw.row;
  draw.position = 1 + random.below(200000);
  row.seed_low = random.bits();
  row.seed_high = random.bits();
  if (spec.focus != Focus::greedy) row.temperature = pick(random, {0.0f, 0.6f, 1.0f, 1.0f, 1.7f, 20.0f});
  if (spec.focus == Focus::temperature) row.temperature = pick(random, {1e-40f, 1e-30f, 1e-4f, 0.1f, 1.0f, 3.0f, 1e4f});
  if (varies(Focus::top_k)) row.top_k = pick(random, {1, 2, 3, 5, 20, 40, 1025, 5000, spec.token_limit, 1 << 30});
  if (varies(Focus::top_p)) row.top_p = pick(random, {1e-30f, 1e-4f, 0.11f, 0.53f, 0.81f, 0.953f, 0.99999f});
  if (varies(Focus::min_p)) row.min_p = pick(random, {1e-6f, 0.05f, 0.3f, 0.9f, 1.0f});
  if (varies(Focus::penalties)) add_penalties(draw, random);
  if (varies(Focus::biases)) add_biases(draw, random);
  if (varies(Focus::masks) && index % 5 != 1) add_mask(draw, spec.token_limit, random);
  if (varies(Focus::logprobs)) row.logprobs = pick(random, {1, 5, 20, 257, kMaxLogprobs});
  if (spec.focus == Focus::drafts) {
    const std::vector<int32_t> tokens = contenders(draw.logits, 6, random);
    draw.drafts.resize(spec.round == kNoRound ? random.below(kMaxDrafts + 1) : spec.round);
    for (int32_t& token : draw.drafts) token = tokens[random.below(tokens.size())];
  }
  if (index % 11 == 7) row.sequence = kPadding;
  if (index % 11 == 7 || index % 13 == 9) {
    draw.logits[random.below(spec.vocabulary)] = pick(random, {NAN, INFINITY, -INFINITY});
  }
  return draw;
}

// Also for a token that stands for a failure, whose logprob means nothing.
double compare_tokens(const std::string& what, const Draw& draw, const std::vector<TokenLogprob>& found,
                      const std::vector<TokenLogprob>& expected) {
  std::vector<int32_t> found_ids, expected_ids;
  std::vector<float> found_logprobs, expected_logprobs;
  for (const auto& [token, logprob] : found) {
    found_ids.push_back(token);
    found_logprobs.push_back(token < 0 ? 0 : logprob);
  }
  for (const auto& [token, logprob] : expected) {
    expected_ids.push_back(token);
    expected_logprobs.push_back(token < 0 ? 0 : logprob);
  }
  compare_exactly(what, found_ids, expected_ids);
  // The sum's roundings add in squares. The logarithm and the differences are as coarse as their arguments.
  const double sum_error = (16 + std::sqrt(draw.logits.size())) * 2 * kUnitF32;
  return compare(what + " logprobs", found_logprobs, expected_logprobs, 1, [&](int64_t i, int64_t) {
    return sum_error + 4 * kUnitF32 * (std::abs(draw.logits[expected_ids[i]]) + std::abs(expected_logprobs[i]));
  });
}

}  // namespace

OpLimits sample_limits(int64_t rows, int64_t vocabulary) {
  OpLimits limits;
  limits.tokens = limits.sequences = rows;
  limits.vocabulary = vocabulary;
  return limits;
}

std::vector<Outcome> sample(Backend& backend, const std::vector<Draw>& draws, int token_limit, int gap, int round) {
  const int32_t count = draws.size();
  const int64_t vocabulary = draws[0].logits.size(), stride = vocabulary + gap, words = mask_words(token_limit);
  const auto slot_of = [&](int32_t index) { return (index + 1) % count; };
  std::vector<float> logits(count * stride, kBetweenRows);
  std::vector<uint16_t> counts(count * vocabulary);
  std::vector<SampleRow> rows;
  std::vector<BatchSequence> sequences(count);
  std::vector<TokenBias> biases;
  std::vector<uint32_t> masks;
  std::vector<int32_t> token_ids;
  std::vector<SlotState> slots(count, {-1, -1});
  const bool has_drafts =
      std::any_of(draws.begin(), draws.end(), [](const Draw& draw) { return !draw.drafts.empty(); });
  for (int32_t index = 0; index < count; ++index) {
    const Draw& draw = draws[index];
    std::copy(draw.logits.begin(), draw.logits.end(), &logits[index * stride]);
    std::copy(draw.counts.begin(), draw.counts.end(), &counts[slot_of(index) * vocabulary]);
    SampleRow& row = rows.emplace_back(draw.row);
    if (row.sequence != kPadding) row.sequence = count - 1 - index;
    row.first_bias = biases.size();
    row.bias_count = draw.biases.size();
    biases.insert(biases.end(), draw.biases.begin(), draw.biases.end());
    row.mask = draw.mask.empty() ? kNoMask : static_cast<int32_t>(masks.size() / words);
    masks.insert(masks.end(), draw.mask.begin(), draw.mask.end());
    const int32_t first = token_ids.size(), followed = draw.drafts.size();
    BatchSequence& sequence = sequences[count - 1 - index];
    if (round != kNoRound) {
      sequence = {slot_of(index), first, 1, draw.position - 2, 0};
      std::copy(draw.drafts.begin(), draw.drafts.end(), slots[slot_of(index)].drafts);
    } else if (has_drafts) {
      sequence = {slot_of(index), first, 1 + kMaxDrafts, draw.position - 1 - followed, 0, kMaxDrafts};
      row.drafts = followed;
    } else {
      const int32_t tokens = std::min(draw.position, 1 + index % 3);
      sequence = {slot_of(index), first, tokens, draw.position - tokens, 0};
    }
    token_ids.resize(first + sequence.token_count);
    std::copy_n(draw.drafts.begin(), row.drafts, token_ids.begin() + first + 1);
  }

  Rig rig(backend);
  const Tensor table = rig.floats("logits", DType::f32, count, logits);
  const Sample op{table.slice_columns(0, vocabulary),
                  token_limit,
                  rig.records("rows", rows),
                  rig.records("biases", biases),
                  rig.records("masks", masks).view(DType::i32, masks.size() / words, words),
                  rig.records("sequences", sequences),
                  rig.records("slots", slots),
                  rig.blank("counts", DType::u16, count, vocabulary),
                  rig.blank("chosen", DType::i32, count, kRecordColumns<TokenLogprob>),
                  rig.blank("best", DType::i32, count, kMaxLogprobs * kRecordColumns<TokenLogprob>),
                  rig.records("token_ids", token_ids),
                  round};
  rig.write(op.counts, counts);
  rig.run(op);
  if (!has_drafts) rig.run(Accept{op.rows, op.chosen, op.sequences, op.token_ids, op.slots, op.counts, {}, {}, round});

  if (gap > 0) logits = rig.read_floats(table);
  counts = rig.read<uint16_t>(op.counts);
  const auto chosen = rig.read<TokenLogprob>(op.chosen), best = rig.read<TokenLogprob>(op.best);
  slots = rig.read<SlotState>(op.slots);
  std::vector<Outcome> outcomes;
  for (int32_t index = 0; index < count; ++index) {
    for (int64_t column = vocabulary; column < stride; ++column) {
      require<Mismatch>(logits[index * stride + column] == kBetweenRows, "row ", index, " was written past its end");
    }
    const auto first_best = best.begin() + index * kMaxLogprobs;
    const auto first_count = counts.begin() + slot_of(index) * vocabulary;
    const int reported = chosen[index].token < 0 ? 0 : std::min(rows[index].logprobs, token_limit);
    Outcome& outcome = outcomes.emplace_back(Outcome{chosen[index],
                                                     {first_best, first_best + reported},
                                                     slots[slot_of(index)],
                                                     {first_count, first_count + vocabulary}});
    std::sort(outcome.best.begin(), outcome.best.end(),
              [](TokenLogprob a, TokenLogprob b) { return a.token < b.token; });
  }
  return outcomes;
}

std::string name_of(const SampleCase& spec) {
  constexpr const char* kNames[] = {"greedy", "temperature", "top_k",    "top_p",      "min_p", "penalties",
                                    "biases", "masks",       "logprobs", "everything", "drafts"};
  return concat(kNames[static_cast<int>(spec.focus)], "_", spec.rows, "x", spec.token_limit, "_of_", spec.vocabulary,
                spec.round == kNoRound ? "" : concat("_round_", spec.round));
}

std::vector<SampleCase> sample_cases() {
  std::vector<SampleCase> cases;
  for (const Focus focus : {Focus::greedy, Focus::temperature, Focus::top_k, Focus::top_p, Focus::min_p,
                            Focus::penalties, Focus::biases, Focus::masks, Focus::logprobs, Focus::everything}) {
    cases.push_back({focus, 5, 5, 40});
    cases.push_back({focus, 259, 250, 40});
    cases.push_back({focus, 8200, 8193, 24});
    cases.push_back({focus, 151936, 151669, focus == Focus::everything ? 12 : 3});
  }
  for (const int vocabulary : {1, 33, 1024, 1025, 4096, 32001}) {
    cases.push_back({Focus::everything, vocabulary, vocabulary, 14});
  }
  for (const int round : {kNoRound, 0, 3}) cases.push_back({Focus::drafts, 700, 690, 40, round});
  cases.push_back({Focus::everything, 9000, 3, 14});
  cases.push_back({Focus::everything, 270001, 270000, 1});
  return cases;
}

SampleCheck::SampleCheck(const SampleCase& spec) : spec_(spec) {
  Random random(name_of(spec));
  for (int index = 0; index < spec.rows; ++index) draws_.push_back(random_draw(spec, index, random));
  expected_ = compute(*open_reference(limits()));
}

std::vector<Outcome> SampleCheck::compute(Backend& backend) const {
  return sample(backend, draws_, spec_.token_limit, spec_.vocabulary % 2 == 0 && spec_.vocabulary < 100000 ? 3 : 0,
                spec_.round);
}

double SampleCheck::run(Backend& backend) const {
  const std::vector<Outcome> outcomes = compute(backend);
  double share = 0;
  for (size_t index = 0; index < draws_.size(); ++index) {
    const Outcome &found = outcomes[index], &expected = expected_[index];
    const Draw& draw = draws_[index];
    const std::string row = concat("row ", index, " (temperature ", draw.row.temperature, ", top_k ", draw.row.top_k,
                                   ", top_p ", draw.row.top_p, ", min_p ", draw.row.min_p, "): ");
    share = std::max(share, compare_tokens(row + "chosen", draw, {found.chosen}, {expected.chosen}));
    share = std::max(share, compare_tokens(row + "best", draw, found.best, expected.best));
    compare_exactly<int32_t>(row + "slot", {found.slot.length, found.slot.next_token},
                             {expected.slot.length, expected.slot.next_token});
    compare_exactly(row + "counts", found.counts, expected.counts);
  }
  return share;
}

}  // namespace turbo::check
