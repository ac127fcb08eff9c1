#include "turbo/engine/step_tables.h"

#include <algorithm>

#include "turbo/core/error.h"
#include "turbo/ops/kv_layout.h"

namespace turbo {
namespace {

constexpr int64_t kBiasColumns = kRecordColumns<TokenBias>;

bool shifts_rope(const Plan& plan) { return plan.images && plan.images->multimodal_rope; }

void validate_range(const char* what, int64_t value, int64_t least, int64_t most) {
  require(value >= least && value <= most, "step: expected ", what, " from ", least, " to ", most, ", found ", value);
}

void validate_indices(const char* what, const std::vector<int32_t>& indices, int64_t count, int first = 0) {
  if (indices.empty()) return;
  const auto [least, most] = std::minmax_element(indices.begin(), indices.end());
  validate_range(what, *least < first ? *least : *most, first, count - 1);
}

void validate(const StepSequence& sequence, const Plan& plan, int token_limit) {
  const int64_t vocabulary = plan.limits.vocabulary;
  validate_range("a slot", sequence.slot, 0, plan.max_batch_size - 1);
  validate_range("a start", sequence.start, 0, plan.session_len - sequence.token_count());
  validate_range("a number of pages", sequence.pages.size(),
                 ceil_div(sequence.start + sequence.token_count(), kPageTokens),
                 ceil_div(plan.session_len, kPageTokens));
  validate_indices("a page", sequence.pages, plan.pages);
  validate_range("a number of state blocks", sequence.state.size(), plan.state_blocks, plan.state_blocks);
  validate_indices("a state block", sequence.state, plan.pages);
  validate_indices("a token id", sequence.tokens, vocabulary);
  validate_indices("a token id", sequence.history, vocabulary, kPadding);
  if (!sequence.sampling) return;
  const int64_t words = mask_words(token_limit);
  if (!sequence.mask.empty()) validate_range("a number of mask words", sequence.mask.size(), words, words);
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
      : tables_(block, shape, plan), biases_(ceil_div(page_count, kBiasColumns)) {}

  Placement add(const StepSequence& sequence) {
    const bool on_device = sequence.tokens.empty();
    Placement placement{tokens_};
    int32_t* ids = tables_.token_ids.row<int32_t>(tokens_);
    if (on_device) *ids = kFromSlot;
    std::copy(sequence.tokens.begin(), sequence.tokens.end(), ids);
    std::copy(sequence.pages.begin(), sequence.pages.end(), tables_.pages.row<int32_t>(pages_));
    std::copy(sequence.state.begin(), sequence.state.end(), tables_.states.row<int32_t>(sequences_));
    add_rope_shifts(sequence.rope_shifts, sequence.token_count());
    add_sequence(sequence.slot, sequence.token_count(), on_device ? kFromSlot : sequence.start, pages_);
    pages_ += sequence.pages.size();
    if (sequence.sampling) {
      placement.sample_row = samples_;
      placement.logprobs = sequence.sampling->row.logprobs;
      if (!sequence.mask.empty()) placement.mask_row = masks_++;
      add_sample(*sequence.sampling, sequences_ - 1, placement.mask_row);
    }
    return placement;
  }

  void pad_sequences(int count) {
    while (sequences_ < count) {
      *tables_.token_ids.row<int32_t>(tokens_) = 0;
      add_rope_shifts({}, 1);
      add_sequence(kPadding, 1, 0, 0);
    }
  }

  void pad_samples(int count) {
    while (samples_ < count) add_sample({}, kPadding, kNoMask);
  }

  const int32_t* end() const { return tables_.biases.row<int32_t>(biases_); }

 private:
  void add_rope_shifts(const std::vector<RopeShift>& shifts, size_t token_count) {
    if (!tables_.rope_shifts) return;
    for (size_t token = 0; token < token_count; ++token) {
      *tables_.rope_shifts.row<RopeShift>(tokens_ + token) =
          shifts.empty() ? RopeShift{} : shifts[std::min(token, shifts.size() - 1)];
    }
  }

  void add_sequence(int32_t slot, int32_t token_count, int32_t start, int32_t first_page) {
    *tables_.sequences.row<BatchSequence>(sequences_++) = {slot, tokens_, token_count, start, first_page};
    tokens_ += token_count;
  }

  // It samples after the last token so far.
  void add_sample(const SamplingParams& sampling, int32_t sequence, int32_t mask_row) {
    SampleRow& row = *tables_.sample_rows.row<SampleRow>(samples_) = sampling.row;
    row.sequence = sequence;
    row.mask = mask_row;
    row.first_bias = biases_;
    row.bias_count = sampling.biases.size();
    std::copy(sampling.biases.begin(), sampling.biases.end(), tables_.biases.row<TokenBias>(biases_));
    biases_ += row.bias_count;
    *tables_.sampled_tokens.row<int32_t>(samples_++) = tokens_ - 1;
  }

  StepTables tables_;
  int32_t sequences_ = 0, tokens_ = 0, samples_ = 0, pages_ = 0, masks_ = 0,
          biases_;  // the next free row of each table
};

}  // namespace

StepShape StepShape::of(const Step& step) {
  StepShape shape;
  for (const StepSequence& sequence : step.sequences) {
    const int count = sequence.token_count();
    shape.sequences += 1;
    shape.tokens += count;
    shape.samples += sequence.sampling != nullptr;
    shape.decoding += count == 1;
    if (count > 1) shape.longest = std::max(shape.longest, count);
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
  pages = rest;
  biases = rest.view(DType::i32, rest.rows / kBiasColumns, kBiasColumns);
}

int64_t StepTables::capacity(const Plan& plan) {
  const OpLimits& limits = plan.limits;
  const int64_t pages = round_up(limits.sequences * ceil_div(limits.context, kPageTokens), kBiasColumns);
  const int64_t sample = kRecordColumns<SampleRow> + 1 + kMaxTokenBiases * kBiasColumns;
  const int64_t token = 1 + (shifts_rope(plan) ? kRopeAxes : 0);
  return limits.sequences * (kRecordColumns<BatchSequence> + sample + plan.state_blocks) + limits.tokens * token +
         pages;
}

void validate(const Step& step, const Plan& plan, int token_limit) {
  validate_range("a number of sequences", step.sequences.size(), 0, plan.max_batch_size);
  int64_t tokens = 0;
  for (const StepSequence& sequence : step.sequences) tokens += std::max<size_t>(sequence.tokens.size(), 1);
  validate_range("a number of tokens", tokens, 0, plan.step_tokens);
  for (const StepSequence& sequence : step.sequences) validate(sequence, plan, token_limit);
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
    if (sequences[index].token_count() == 1) placements[index] = writer.add(sequences[index]);
  }
  writer.pad_sequences(shape.decoding);
  for (size_t index = 0; index < sequences.size(); ++index) {
    if (sequences[index].token_count() > 1) placements[index] = writer.add(sequences[index]);
  }
  writer.pad_samples(shape.samples);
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
