#include "engine/fake_device.h"

#include <algorithm>
#include <set>
#include <utility>

#include "turbo/core/error.h"
#include "turbo/engine/run/device_images.h"

namespace turbo::test {
namespace {

constexpr uint64_t kUnwritten = 0;
constexpr uint64_t kNan = 1;

// Like real keys and values, a cell depends on its token and on all before it.
uint64_t next_cell(uint64_t before, int32_t token, uint64_t image_input) {
  return before == kNan || token == kNanToken ? kNan : mix_bits(before + token + 2 + image_input) | 2;
}

// Folds one more cell into what attention has read.
uint64_t attend(uint64_t context, uint64_t cell) {
  return context == kNan || cell == kNan ? kNan : mix_bits(context + cell) | 2;
}

uint64_t count_of(int32_t token, bool in_prompt) { return mix_bits(2 * token + 1 + in_prompt); }

float logit_of(uint64_t context, int token) { return static_cast<float>(mix_bits(context + token) % 1000); }

SequenceResult sample(uint64_t context, uint64_t counts, int position, int prompt_length,
                      const SamplingParams& sampling, uint32_t mask) {
  const SampleRow& row = sampling.row;
  if (context == kNan) return {{{kNotFinite, 0}}, {}};
  if (row.seed_low == kStraySeed && position == prompt_length + 2) return {{{kFakeVocabulary.token_limit, 0}}, {}};
  const uint64_t draw = mix_bits(context + row.seed_low + (row.penalized() ? counts : 0));
  for (int offset = 0; offset < kFakeVocabulary.token_limit; ++offset) {
    const auto token = static_cast<int32_t>((draw + offset) % kFakeVocabulary.token_limit);
    const auto bans = [&](const TokenBias& bias) {
      return bias.token == token && (bias.bias < -1e30f || position < bias.until);
    };
    if (!(mask >> token & 1) || std::any_of(sampling.biases.begin(), sampling.biases.end(), bans)) continue;
    SequenceResult result{{{token, -logit_of(context, token)}}, {}};
    if (row.logprobs > 0) result.best.emplace_back();
    for (int best = 0; best < row.logprobs; ++best) result.best[0].push_back({best, -logit_of(context, best)});
    return result;
  }
  return {{{kNothingAllowed, 0}}, {}};
}

// Each block of a state holds it in a way of its own, so that their order matters.
uint64_t state_mark(size_t index) { return uint64_t{index} << 8; }

// Every block that a step reads or writes.
std::vector<int32_t> blocks_of(const Step& step) {
  std::vector<int32_t> blocks;
  for (const StepSequence& sequence : step.sequences) {
    blocks.insert(blocks.end(), sequence.pages.begin(), sequence.pages.end());
    blocks.insert(blocks.end(), sequence.state.begin(), sequence.state.end());
  }
  for (const auto* copies : {&step.restores, &step.saves}) {
    for (const BlockCopy& copy : *copies) blocks.insert(blocks.end(), {copy.source, copy.target});
  }
  return blocks;
}

}  // namespace

FakeDevice::FakeDevice(const Plan& plan, int page_tokens)
    : plan_(plan),
      page_tokens_(page_tokens),
      cells_(plan.pages * page_tokens),
      slots_(plan.max_batch_size),
      encoder_(plan) {}

void FakeDevice::launch(const Step& step) {
  check(step);
  queue_.push_back(step);
}

void FakeDevice::check(const Step& step) const {
  require(static_cast<int>(queue_.size()) < plan_.steps_in_flight, "too many steps are in flight");
  require(!step.sequences.empty() || step.encoding, "a step is empty");
  validate_images(step, plan_);
  std::set<int> slots;
  int tokens = 0;
  int prompt_tokens = 0, drafts = 0;
  for (const StepSequence& sequence : step.sequences) {
    const int end = sequence.start + sequence.token_count() + (sequence.drafting ? step.rounds - 1 : 0);
    require(slots.insert(sequence.slot).second, "a slot is in a step twice");
    require(end <= plan_.session_len, "a sequence is longer than the session");
    require(static_cast<int>(sequence.pages.size()) == ceil_div(end, page_tokens_), "a page table has the wrong size");
    require(static_cast<int>(sequence.state.size()) == plan_.state_blocks, "a state has the wrong size");
    tokens += sequence.token_count();
    drafts += static_cast<int>(sequence.drafts.size());
    prompt_tokens += static_cast<int>(sequence.tokens.size());
  }
  require(tokens <= plan_.step_tokens && prompt_tokens <= plan_.prefill_chunk, "a step has too many tokens");
  require(drafts + step.rounds == 0 || prompt_tokens == 0, "a step with a prompt has drafts");
  require((drafts == 0 || tokens <= plan_.drafts.tokens) && step.rounds <= plan_.drafts.most,
          "a step has too many drafts");
  const auto copies = static_cast<int>(std::max(step.restores.size(), step.saves.size()));
  require(copies <= plan_.max_batch_size * plan_.state_blocks, "a step has too many copies");

  const std::set<int32_t> freed(step.freed_pages.begin(), step.freed_pages.end());
  for (const Step& unfinished : queue_) {
    for (const int32_t page : blocks_of(unfinished)) {
      require(!freed.count(page), "a page was freed under a step in flight");
    }
    for (const StepSequence& earlier : unfinished.sequences) {
      for (const StepSequence& later : step.sequences) {
        require(later.slot != earlier.slot ||
                    ((later.start > earlier.start || (plan_.drafts.most > 0 && later.tokens.empty())) &&
                     !(earlier.sampling && !later.tokens.empty())),
                "a slot was reused under a step in flight");
        require(later.slot != earlier.slot || !later.tokens.empty() || plan_.pp() <= 1,
                "a pipeline's first stage needs a token that has not left its last");
      }
    }
  }
}

StepResult FakeDevice::finish() {
  require(!queue_.empty(), "no step is in flight");
  const Step step = std::move(queue_.front());
  queue_.pop_front();
  for (const int32_t page : step.freed_pages) std::fill_n(block(page), page_tokens_, kUnwritten);
  copy(step.restores);
  if (step.encoding) encoder_.run(step.encoding);
  StepResult result;
  for (const StepSequence& sequence : step.sequences) result.push_back(run(sequence, step.rounds));
  for (const BlockCopy& save : step.saves) require(*block(save.target) == kUnwritten, "a live block was overwritten");
  copy(step.saves);
  return result;
}

void FakeDevice::copy(const std::vector<BlockCopy>& copies) {
  std::set<int32_t> targets;
  for (const BlockCopy& each : copies) require(targets.insert(each.target).second, "a block is a target twice");
  for (const auto& [source, target] : copies) {
    require(!targets.count(source), "a block is both a source and a target");
    require(*block(source) != kUnwritten, "a dead block was copied");
    std::copy_n(block(source), page_tokens_, block(target));
  }
}

uint64_t FakeDevice::read_state(const StepSequence& sequence) {
  const uint64_t state = *block(sequence.state.front());
  require((state == kUnwritten) == (sequence.start == 0), "a live state was overwritten, or a dead one read");
  for (size_t i = 0; i < sequence.state.size(); ++i) {
    const uint64_t expected = state == kUnwritten ? kUnwritten : state ^ state_mark(i);
    require(*block(sequence.state[i]) == expected, "a state's blocks do not belong together");
  }
  return state;
}

void FakeDevice::write_state(const StepSequence& sequence, uint64_t state) {
  for (size_t i = 0; i < sequence.state.size(); ++i) {
    std::fill_n(block(sequence.state[i]), page_tokens_, state ^ state_mark(i));
  }
}

SequenceResult FakeDevice::run(StepSequence sequence, int rounds) {
  Slot& slot = slots_.at(sequence.slot);
  std::vector<int32_t> tokens = sequence.tokens;
  if (tokens.empty()) {
    const bool placed = slot.length == sequence.start || (slot.length < sequence.start && plan_.drafts.most > 0);
    require(slot.next_token && placed, "a slot does not hold this sequence's next token");
    sequence.start = slot.length;
    tokens = {*slot.next_token};
    for (const int32_t given : sequence.drafts) {
      tokens.push_back(given == kFromSlot ? slot.drafts.at(tokens.size() - 1) : given);
    }
  } else {
    slot.state.reset();
  }
  slot.next_token.reset();
  slot.drafts.clear();
  if (!sequence.history.empty()) slot.counts = 0;
  for (int i = 0; i < static_cast<int>(sequence.history.size()); ++i) {
    if (sequence.history[i] != kPadding) slot.counts += count_of(sequence.history[i], i < sequence.prompt_length);
  }

  uint64_t before = 0;
  uint64_t context = 0;
  for (int position = 0; position < sequence.start + sequence.token_count(); ++position) {
    const bool written = position >= sequence.start;
    require((cell(sequence, position) == kUnwritten) == written,
            written ? "a live cell was overwritten" : "a dead cell was read");
    if (!written) context = attend(context, before = cell(sequence, position));
  }
  if (!sequence.state.empty()) before = std::exchange(slot.state, std::nullopt).value_or(read_state(sequence));

  const bool corrupting = sequence.sampling && sequence.sampling->row.seed_low == kCorruptingSeed;
  const int certain = tokens.size() - sequence.drafts.size();
  SequenceResult result;
  for (int row = 0; row < certain || (row < sequence.token_count() && result.tokens.back().token == tokens[row]);
       ++row) {
    before = corrupting ? kNan : next_cell(before, tokens[row], encoder_.input(sequence, row));
    cell(sequence, sequence.start + row) = before;
    context = attend(context, before);
    slot.length = sequence.start + row + 1;
    for (int token = 0; sequence.logits && token < kFakeVocabulary.size; ++token) {
      sequence.logits[row * kFakeVocabulary.size + token] = logit_of(context, token);
    }
    if (row + 1 == certain) write_state(sequence, before);
    if (row >= certain) slot.state = before;
    if (row + 1 < certain || !sequence.sampling) continue;
    const SequenceResult own = sample(context, slot.counts, slot.length, sequence.prompt_length, *sequence.sampling,
                                      sequence.masks.empty() ? ~0u : sequence.masks.at(row + 1 - certain)[0]);
    result.tokens.push_back(own.tokens[0]);
    result.best.insert(result.best.end(), own.best.begin(), own.best.end());
    slot.next_token = std::max(own.tokens[0].token, 0);
    slot.counts += count_of(*slot.next_token, false);
  }
  if (sequence.drafting) slot.drafts = draft(sequence, rounds, before, context);
  if (!sequence.masks.empty()) result.drafts = slot.drafts;
  return result;
}

std::vector<int32_t> FakeDevice::draft(const StepSequence& sequence, int rounds, uint64_t before, uint64_t context) {
  const Slot& slot = slots_.at(sequence.slot);
  std::vector<int32_t> drafts;
  uint64_t counts = slot.counts;
  for (int32_t round = 0, token = *slot.next_token; round < rounds; ++round) {
    require(round == 0 || cell(sequence, slot.length - 1 + round) == kUnwritten, "a round overwrote a live cell");
    before = next_cell(before, token, encoder_.input(sequence, round));
    context = attend(context, before);
    token = std::max(sample(context, counts, slot.length + round + 1, sequence.prompt_length, *sequence.sampling, ~0u)
                         .tokens[0]
                         .token,
                     0);
    if (mix_bits(context) % 1000 >= hits * 1000) token = (token + 1) % kFakeVocabulary.token_limit;
    counts += count_of(token, false);
    drafts.push_back(token);
  }
  return drafts;
}

void Answer::add(const Update& update) {
  require(!finish_reason, "an update came after the last");
  tokens.insert(tokens.end(), update.tokens.begin(), update.tokens.end());
  for (const auto& entries : update.logprobs) {
    for (const TokenLogprob& entry : entries) logprobs.push_back(entry.logprob);
  }
  if (const float* values = update.logits.values.get()) {
    logits.assign(values, values + update.logits.tokens * update.logits.vocabulary);
  }
  finish_reason = update.finish_reason;
  error = update.error;
  fault = update.fault;
  cached_tokens = update.cached_tokens;
  queued_seconds = update.queued_seconds;
}

uint32_t fake_mask(const Request& request, const std::vector<int32_t>& answer) {
  static_assert(mask_words(kFakeVocabulary.token_limit) == 1);
  uint64_t state = mix_bits(request.prompt.size());
  for (const int32_t token : answer) state = mix_bits(state + token + 1);
  if (state % 8 == 0 && !request.stop_ids.empty()) return 1u << request.stop_ids[0];
  if (state % 16 == 1 && request.seed > 0) return 0;
  return state >> 32;
}

Answer solo_answer(const Request& request, int session_len, bool guided) {
  Request text = request;
  text.tiles.clear();
  const Job job = make_job(text, kFakeVocabulary, session_len);
  SoloImages images(request.tiles);
  const int prompt_length = static_cast<int>(job.prompt.size());
  Answer answer;
  uint64_t cell = 0;
  uint64_t context = 0;
  uint64_t counts = 0;
  const auto read = [&](int32_t token, bool in_prompt) {
    const auto [input, placeholder] = images.next();
    cell = next_cell(cell, token, input);
    context = attend(context, cell);
    if (!placeholder) counts += count_of(token, in_prompt);
  };
  for (const int32_t token : job.prompt) {
    read(token, true);
    for (int id = 0; request.logits && id < kFakeVocabulary.size; ++id) answer.logits.push_back(logit_of(context, id));
  }
  if (request.seed == kCorruptingSeed) context = kNan;

  for (int i = 0; i < job.max_new_tokens && !answer.finish_reason; ++i) {
    const uint32_t mask = guided ? fake_mask(request, answer.tokens) : ~0u;
    SamplingParams sampling = *job.sampling;
    SequenceResult result = sample(context, counts, prompt_length + i, prompt_length, sampling, mask);
    if (guided && result.tokens[0].token == kNothingAllowed) {
      for (TokenBias& bias : sampling.biases) bias.until = 0;
      result = sample(context, counts, prompt_length + i, prompt_length, sampling, mask);
    }
    const TokenLogprob chosen = result.tokens[0];
    if (chosen.token < 0 || chosen.token >= kFakeVocabulary.token_limit) {
      answer.finish_reason = FinishReason::error;
      break;
    }
    answer.tokens.push_back(chosen.token);
    for (int best = 0; best < request.logprobs.value_or(0); ++best) answer.logprobs.push_back(-logit_of(context, best));
    if (request.logprobs) answer.logprobs.push_back(chosen.logprob);
    if (std::count(request.stop_ids.begin(), request.stop_ids.end(), chosen.token)) {
      answer.finish_reason = FinishReason::stop;
    }
    read(chosen.token, false);
  }
  if (!answer.finish_reason) answer.finish_reason = FinishReason::length;
  return answer;
}

Request plain_request(int prompt_length, int max_new_tokens, int flavour) {
  Request request;
  for (int i = 0; i < prompt_length; ++i) {
    request.prompt.push_back(mix_bits(uint64_t{1000003} * flavour + i) % kFakeVocabulary.token_limit);
  }
  request.max_new_tokens = max_new_tokens;
  return request;
}

Plan plain_plan(int pages, int page_tokens, int steps_in_flight) {
  Plan plan;
  plan.pages = pages;
  plan.session_len = pages * page_tokens;
  plan.max_batch_size = 64;
  plan.prefill_chunk = 4096;
  plan.busy_prefill_chunk = 512;
  plan.step_tokens = plan.prefill_chunk + plan.max_batch_size;
  plan.steps_in_flight = steps_in_flight;
  return plan;
}

Plan pipelined(Plan plan, const std::vector<int>& layers) {
  plan.stages.clear();
  int first = 0;
  for (const int count : layers) plan.stages.emplace_back().layers = {std::exchange(first, first + count), count};
  plan.steps_in_flight = plan.pp();
  return plan;
}

}  // namespace turbo::test
