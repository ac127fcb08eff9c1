#include "turbo/engine/step_tables.h"

#include <algorithm>

#include "turbo/core/error.h"
#include "turbo/ops/kv_layout.h"

namespace turbo {
namespace {

constexpr int64_t kBiasColumns = kRecordColumns<TokenBias>;

bool shifts_rope(const Plan& plan) { return plan.images && plan.images->multimodal_rope; }

bool has_mtp(const Plan& plan) { return plan.drafts.source == DraftSource::mtp; }

void validate_range(const char* what, int64_t value, int64_t least, int64_t most) {
  require(value >= least && value <= most, "step: expected ", what, " from ", least, " to ", most, ", found ", value);
}

void validate_indices(const char* what, const std::vector<int32_t>& indices, int64_t count, int first = 0) {
  if (indices.empty()) return;
  const auto [least, most] = std::minmax_element(indices.begin(), indices.end());
  validate_range(what, *least < first ? *least : *most, first, count - 1);
}

void validate(const StepSequence& sequence, int rounds, const Plan& plan, int token_limit) {
  const int64_t vocabulary = plan.limits.vocabulary;
  const int positions = sequence.token_count() + (sequence.drafting ? std::max(rounds - 1, 0) : 0);
  validate_range("a slot", sequence.slot, 0, plan.max_batch_size - 1);
  validate_range("a start", sequence.start, 0, plan.session_len - positions);
  validate_range("a number of pages", sequence.pages.size(), ceil_div(sequence.start + positions, kPageTokens),
                 ceil_div(plan.session_len, kPageTokens));
  validate_indices("a page", sequence.pages, plan.pages);
  validate_range("a number of state blocks", sequence.state.size(), plan.state_blocks, plan.state_blocks);
  validate_indices("a state block", sequence.state, plan.pages);
  validate_indices("a token id", sequence.tokens, vocabulary);
  validate_indices("a token id", sequence.history, vocabulary, kPadding);
  validate_range("a token id", sequence.next_token, 0, vocabulary - 1);
  validate_range("a number of drafts", sequence.drafts.size(), 0, sequence.sampling ? plan.drafts.most : 0);
  validate_indices("a draft", sequence.drafts, vocabulary, kFromSlot);
  if (!sequence.sampling) return;
  const int64_t words = mask_words(token_limit);
  const int64_t masks = sequence.masks.empty() ? 0 : 1 + sequence.drafts.size();
  validate_range("a number of masks", sequence.masks.size(), masks, masks);
  for (const TokenMask& mask : sequence.masks) validate_range("a number of mask words", mask.size(), words, words);
  validate_range("a number of logprobs", sequence.sampling->row.logprobs, 0, kMaxLogprobs);
  validate_range("a number of biases", sequence.sampling->biases.size(), 0, kMaxTokenBiases);
  for (const TokenBias& bias : sequence.sampling->biases) validate_range("a token id", bias.token, 0, vocabulary - 1);
}

void validate(const std::vector<BlockCopy>& copies, const Plan& plan) {
  validate_range("a number of blocks to copy", copies.size(), 0, int64_t{plan.max_batch_size} * plan.state_blocks);
  for (const BlockCopy& copy : copies) {
    for (const int32_t block : {copy.source, copy.target}) validate_range("a block to copy", block, 0, plan.pages - 1);
  }
}

// Appends sequences to the tables of a block in host memory.
class TableWriter {
 public:
  TableWriter(const Tensor& block, const StepShape& shape, const Plan& plan, int64_t page_count)
      : tables_(block, shape, plan), biases_(ceil_div(page_count, kBiasColumns)) {
    std::fill(block.as<int32_t>(), tables_.pages.as<int32_t>(), 0);  // which is what padding needs
  }

  Placement add(const StepSequence& sequence, int rounds) {
    const bool on_device = sequence.tokens.empty();
    const int32_t count = sequence.token_count(), drafts = sequence.drafts.size();
    Placement placement{tokens_};
    int32_t* ids = tables_.token_ids.row<int32_t>(tokens_);
    if (on_device) *ids = kFromSlot;
    std::copy(sequence.tokens.begin(), sequence.tokens.end(), ids);
    std::copy(sequence.drafts.begin(), sequence.drafts.end(), ids + 1);
    std::copy(sequence.pages.begin(), sequence.pages.end(), tables_.pages.row<int32_t>(pages_));
    std::copy(sequence.state.begin(), sequence.state.end(), tables_.states.row<int32_t>(sequences_));
    write_rope_shifts(tables_.rope_shifts, tokens_, sequence.rope_shifts, count);
    if (tables_.next_ids && !on_device) {
      *std::copy(ids + 1, ids + count, tables_.next_ids.row<int32_t>(tokens_)) = sequence.next_token;
    }
    if (sequence.sampling) {
      placement = {tokens_,
                   samples_,
                   1 + drafts,
                   sequence.sampling->row.logprobs,
                   sequence.masks.empty() ? kNoMask : masks_,
                   sequence.slot};
      if (sequence.drafting && !sequence.masks.empty()) placement.reported_drafts = rounds;
      add_samples(sequence);
    }
    if (rounds > 0) add_to_rounds(sequence, placement);
    add_sequence({sequence.slot, tokens_, count, on_device ? kFromSlot : sequence.start, pages_, drafts});
    pages_ += sequence.pages.size();
    return placement;
  }

  void pad_sequences(int count) {
    while (sequences_ < count) add_sequence({kPadding, tokens_, 1, 0, 0});
  }

  void pad_samples() {
    for (; samples_ < tables_.sample_rows.rows; ++samples_) {
      *tables_.sample_rows.row<SampleRow>(samples_) = padding_row();
      *tables_.sampled_tokens.row<int32_t>(samples_) = 0;
    }
  }

  const int32_t* end() const { return tables_.biases.row<int32_t>(biases_); }

 private:
  static SampleRow padding_row() {
    SampleRow row = kGreedyRow;
    row.sequence = kPadding;
    return row;
  }

  static void write_rope_shifts(const Tensor& table, int first, const std::vector<RopeShift>& shifts, size_t count) {
    if (!table || shifts.empty()) return;
    for (size_t token = 0; token < count; ++token) {
      *table.row<RopeShift>(first + token) = shifts[std::min(token, shifts.size() - 1)];
    }
  }

  // These two come before the sequence is added.
  void add_samples(const StepSequence& sequence) {
    const SamplingParams& sampling = *sequence.sampling;
    const int32_t drafts = sequence.drafts.size(), first = tokens_ + sequence.token_count() - drafts - 1;
    for (int32_t draft = 0; draft <= drafts; ++draft) {
      SampleRow& row = *tables_.sample_rows.row<SampleRow>(samples_) = sampling.row;
      row.sequence = sequences_;
      row.mask = sequence.masks.empty() ? kNoMask : masks_++;
      row.first_bias = biases_;
      row.bias_count = sampling.biases.size();
      row.drafts = draft;
      *tables_.sampled_tokens.row<int32_t>(samples_++) = first + draft;
    }
    std::copy(sampling.biases.begin(), sampling.biases.end(), tables_.biases.row<TokenBias>(biases_));
    biases_ += sampling.biases.size();
  }

  // A draft is sampled as the token itself will be, with the same random numbers, so that the two tend to agree.
  void add_to_rounds(const StepSequence& sequence, const Placement& placement) {
    const bool drafting = sequence.drafting && sequence.sampling;
    *tables_.rounds.sequences.row<BatchSequence>(sequences_) = {drafting ? sequence.slot : kPadding, sequences_, 1,
                                                                kFromSlot, pages_};
    write_rope_shifts(tables_.rounds.rope_shifts, sequences_, sequence.rope_shifts, 1);
    SampleRow& row = *tables_.rounds.sample_rows.row<SampleRow>(sequences_) =
        drafting ? *tables_.sample_rows.row<SampleRow>(placement.sample_row) : padding_row();
    row.mask = kNoMask;
    row.logprobs = 0;
  }

  void add_sequence(const BatchSequence& sequence) {
    *tables_.sequences.row<BatchSequence>(sequences_++) = sequence;
    tokens_ += sequence.token_count;
  }

  StepTables tables_;
  // The next free row of each table.
  int32_t sequences_ = 0, tokens_ = 0, samples_ = 0, pages_ = 0, masks_ = 0, biases_;
};

}  // namespace

StepShape StepShape::of(const Step& step) {
  StepShape shape;
  for (const StepSequence& sequence : step.sequences) {
    const int count = sequence.token_count();
    shape.sequences += 1;
    shape.tokens += count;
    shape.samples += sequence.sampling ? 1 + sequence.drafts.size() : 0;
    shape.decoding += sequence.decodes();
    int& most = sequence.decodes() ? shape.width : shape.longest;
    most = std::max(most, count);
  }
  return shape;
}

StepTables::StepTables(const Tensor& block, const StepShape& shape, const Plan& plan) {
  Tensor rest = block;
  const auto take = [&rest](int64_t rows, int64_t columns) {
    const Tensor table = rest.view(DType::i32, rows, columns);
    rest = rest.slice_rows(table.size(), rest.rows - table.size());
    return table;
  };
  sequences = take(shape.sequences, kRecordColumns<BatchSequence>);
  token_ids = take(shape.tokens, 1);
  sample_rows = take(shape.samples, kRecordColumns<SampleRow>);
  sampled_tokens = take(shape.samples, 1);
  if (plan.state_blocks > 0) states = take(shape.sequences, plan.state_blocks);
  if (shifts_rope(plan)) rope_shifts = take(shape.tokens, kRopeAxes);
  if (has_mtp(plan)) {
    next_ids = take(shape.tokens, 1);
    last_tokens = take(shape.sequences, 1);
    rounds.sequences = take(shape.sequences, kRecordColumns<BatchSequence>);
    rounds.token_ids = take(shape.sequences, 1);
    rounds.sample_rows = take(shape.sequences, kRecordColumns<SampleRow>);
    if (shifts_rope(plan)) rounds.rope_shifts = take(shape.sequences, kRopeAxes);
  }
  pages = rest;
  biases = rest.view(DType::i32, rest.rows / kBiasColumns, kBiasColumns);
}

int64_t StepTables::capacity(const Plan& plan) {
  const int64_t pages = round_up(plan.max_batch_size * ceil_div(plan.limits.context, kPageTokens), kBiasColumns);
  const int64_t sample = kRecordColumns<SampleRow> + 1;
  const int64_t token = 1 + (shifts_rope(plan) ? kRopeAxes : 0);
  const int64_t in_rounds = has_mtp(plan) ? kRecordColumns<BatchSequence> + token + sample : 0;
  const int64_t sequence =
      kRecordColumns<BatchSequence> + plan.state_blocks + kMaxTokenBiases * kBiasColumns + in_rounds;
  return plan.max_batch_size * sequence + plan.limits.sequences * sample +
         plan.limits.tokens * (token + has_mtp(plan)) + pages;
}

void validate(const Step& step, const Plan& plan, int token_limit) {
  validate_range("a number of sequences", step.sequences.size(), 0, plan.max_batch_size);
  int64_t tokens = 0, given = 0, drafts = 0;
  for (const StepSequence& sequence : step.sequences) {
    tokens += std::max<size_t>(sequence.tokens.size(), 1) + sequence.drafts.size();
    given += sequence.tokens.size();
    drafts += sequence.drafts.size();
  }
  validate_range("a number of tokens", tokens, 0, drafts > 0 ? plan.drafts.tokens : plan.step_tokens);
  validate_range("a number of rounds", step.rounds, 0, has_mtp(plan) && tokens > 0 ? plan.drafts.most : 0);
  require(given == 0 || drafts + step.rounds == 0, "step: one with a prompt's tokens has neither drafts nor rounds");
  for (const StepSequence& sequence : step.sequences) validate(sequence, step.rounds, plan, token_limit);
  validate_indices("a page", step.freed_pages, plan.pages);
  validate(step.restores, plan);
  validate(step.saves, plan);
}

int64_t write_tables(const Step& step, const StepShape& shape, const Plan& plan, const Tensor& block,
                     std::vector<Placement>& placements) {
  const std::vector<StepSequence>& sequences = step.sequences;
  int64_t page_count = 0;
  for (const StepSequence& sequence : sequences) page_count += sequence.pages.size();
  placements.resize(sequences.size());

  TableWriter writer(block, shape, plan, page_count);
  for (size_t index = 0; index < sequences.size(); ++index) {
    if (sequences[index].decodes()) placements[index] = writer.add(sequences[index], step.rounds);
  }
  writer.pad_sequences(shape.decoding);
  for (size_t index = 0; index < sequences.size(); ++index) {
    if (!sequences[index].decodes()) placements[index] = writer.add(sequences[index], step.rounds);
  }
  writer.pad_samples();
  return writer.end() - block.as<int32_t>();
}

void write_counts(const StepSequence& sequence, const Tensor& counts) {
  uint16_t* seen = counts.as<uint16_t>();
  std::fill_n(seen, counts.columns, 0);
  int position = 0;
  for (const int32_t token : sequence.history) {
    const bool in_prompt = position++ < sequence.prompt_length;
    if (token == kPadding) continue;
    if (in_prompt) {
      seen[token] |= kInPrompt;
    } else if ((seen[token] & kCountMask) != kCountMask) {
      ++seen[token];
    }
  }
}

}  // namespace turbo
