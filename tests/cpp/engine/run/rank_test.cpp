#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <thread>

#include "engine/devices.h"
#include "engine/naive_decoder.h"
#include "support/backends.h"
#include "turbo/core/error.h"

namespace turbo {
namespace {

using test::naive_logits;
using test::Ranks;
using test::tiny_spec;
using test::TinyModel;
using test::TinyOptions;
using Tokens = std::vector<int32_t>;

constexpr int kVocabulary = TinyOptions{}.vocabulary, kTokenLimit = TinyOptions{}.token_limit;

Tokens random_tokens(int count, uint32_t seed = 0) {
  std::mt19937 random(seed);
  Tokens tokens(count);
  for (int32_t& token : tokens) token = random() % kVocabulary;
  return tokens;
}

// Each slot has two pages of its own, out of order.
StepSequence sequence_in(int slot, int start, Tokens tokens, std::optional<SamplingParams> sampling = {}) {
  StepSequence sequence;
  sequence.slot = slot;
  sequence.start = start;
  sequence.tokens = std::move(tokens);
  sequence.pages = {11 - slot, slot};
  if (sampling) sequence.sampling = std::make_shared<SamplingParams>(*sampling);
  return sequence;
}

StepResult run(Executor& rank, const Step& step) {
  rank.launch(step);
  return rank.finish();
}

std::vector<float> logits_of(Executor& rank, const Tokens& tokens, size_t chunk = SIZE_MAX) {
  std::vector<float> logits(tokens.size() * kVocabulary);
  for (size_t start = 0, count = 0; start < tokens.size(); start += count) {
    count = std::min(chunk, tokens.size() - start);
    StepSequence sequence = sequence_in(1, start, {tokens.begin() + start, tokens.begin() + start + count});
    sequence.logits = &logits[start * kVocabulary];
    run(rank, {{sequence}, {}});
  }
  return logits;
}

class RankTest : public testing::TestWithParam<Ranks> {
 protected:
  RankTest() {
    settings.session_len = 128;
    settings.max_batch_size = 6;
    settings.max_prefill_token_num = 100;
    settings.cache_tokens = 12 * kPageTokens;
    settings.threads = 2;
    settings.tp = GetParam().count;
  }

  void SetUp() override {
    const std::string reason = test::why_unavailable(GetParam());
    if (!reason.empty()) GTEST_SKIP() << reason;
  }

  bool on_cuda() const { return GetParam().kind == BackendKind::cuda; }

  std::unique_ptr<Executor> load(TinyModel& model) { return load(model, test::open_devices(GetParam())); }
  std::unique_ptr<Executor> load(TinyModel& model, Devices devices) {
    plan = make_plan(model.spec(), settings, {GetParam().kind, "", kGiB});
    return load_team(std::move(devices), model.spec(), plan, model);
  }

  // Roundings are independent, so their relative errors add in quadrature. Each is at most `unit` and typically under
  // half of it, so this is ten standard deviations of a logit's error.
  double tolerance(const std::vector<double>& logits, const ModelSpec& spec) const {
    const LayerSpec& layer = spec.layers[0];
    double unit = 0x1p-11, roundings = 2;  // a layer: keys and values, to fp16
    if (on_cuda()) roundings = 12;         // and every activation, and weights that are not fp16
    if (GetParam().kind == BackendKind::cpu) {
      for (const MatrixFormat& format : {test::attention_of(layer).v.format, layer.feed_forward.up.format}) {
        // The inputs of four products: to bf16, or to 254 steps over a group whose largest is about 2.5 deviations.
        if (format.dtype == DType::bf16) unit = std::max(unit, 0x1p-8), roundings = 4;
        if (format.quantized()) unit = 2.5 / 254, roundings = 4;
      }
    }
    const double size =
        std::sqrt(std::inner_product(logits.begin(), logits.end(), logits.begin(), 0.0) / logits.size());
    return 5 * unit * std::sqrt(roundings * spec.layers.size()) * size;
  }

  void expect_oracle_logits(TinyModel& model, const Tokens& tokens, const std::vector<float>& found) const {
    const std::vector<double> expected = naive_logits(model, tokens);
    const double allowed = tolerance(expected, model.spec());
    for (size_t index = 0; index < expected.size(); ++index) {
      ASSERT_NEAR(found[index], expected[index], allowed) << "token " << index / kVocabulary;
    }
  }

  // Each of `answer` must be the oracle's likeliest token after `prompt` and those before it, with its logprob.
  void expect_oracle_answer(TinyModel& model, const Tokens& prompt, const std::vector<TokenLogprob>& answer) const {
    Tokens tokens = prompt;
    for (const TokenLogprob& entry : answer) tokens.push_back(entry.token);
    const std::vector<double> logits = naive_logits(model, tokens);
    const double allowed = 2 * tolerance(logits, model.spec());  // for a difference of two logits
    const double* row = &logits[(prompt.size() - 1) * kVocabulary];
    for (const auto& [token, logprob] : answer) {
      double total = 0;
      for (int id = 0; id < kVocabulary; ++id) total += std::exp(row[id]);
      EXPECT_NEAR(row[token], *std::max_element(row, row + kTokenLimit), allowed);
      EXPECT_NEAR(logprob, row[token] - std::log(total), allowed);
      row += kVocabulary;
    }
  }

  // Prefills the prompts together, then decodes with as many steps in flight as the plan allows. One sequence leaves
  // after each decode step, so every batch size comes up.
  std::vector<std::vector<TokenLogprob>> generate(Executor& rank, const std::vector<Tokens>& prompts) const {
    const int count = prompts.size();
    std::vector<std::vector<TokenLogprob>> answers(count);
    for (int launched = 0, finished = 0; finished <= count;) {
      if (launched <= count && launched - finished < plan.steps_in_flight) {
        Step step;
        for (int slot = 0; slot < count - std::max(launched - 1, 0); ++slot) {
          step.sequences.push_back(launched == 0
                                       ? sequence_in(slot, 0, prompts[slot], SamplingParams{})
                                       : sequence_in(slot, prompts[slot].size() + launched - 1, {}, SamplingParams{}));
        }
        rank.launch(step);
        ++launched;
      } else {
        const StepResult result = rank.finish();
        for (size_t slot = 0; slot < result.size(); ++slot) answers[slot].push_back(result[slot].tokens.at(0));
        ++finished;
      }
    }
    return answers;
  }

  Settings settings;
  Plan plan;
};

TEST_P(RankTest, LogitsMatchTheOracleForEveryKindOfModel) {
  std::map<std::string, ModelSpec> specs;
  const auto add = [&](const char* name, const std::function<void(TinyOptions&)>& change) -> ModelSpec& {
    TinyOptions options;
    change(options);
    return specs[name] = tiny_spec(options);
  };
  add("fp16", [](TinyOptions&) {});
  add("fp32, biased", [](TinyOptions& o) { o.format.dtype = DType::f32, o.bias = true; }).head.bias = true;
  add("bf16, tied", [](TinyOptions& o) { o.format.dtype = DType::bf16, o.tied = o.qk_norm = true; });
  add("4-bit, reordered", [](TinyOptions& o) { o.format = {DType::f16, 4, 32, true}, o.column_orders = true; });
  add("8-bit, tied", [](TinyOptions& o) { o.format = {DType::f16, 8, 64}, o.tied = true; }).embedding = {DType::f16, 8,
                                                                                                         64};
  ModelSpec& windowed = add("windowed, partly turned", [](TinyOptions& o) { o.window = 9, o.head_dim = 24; });
  windowed.rope.frequencies.resize(4);
  windowed.rope.scale = 1.125;
  LayerSpec& mixed = add("mixed formats", [](TinyOptions& o) { o.bias = true; }).layers[0];
  test::attention_of(mixed).k.bias = false;
  test::attention_of(mixed).v.format = mixed.feed_forward.up.format = {DType::f16, 4, 64, true};

  const Tokens tokens = random_tokens(70);
  for (const auto& [name, spec] : specs) {
    SCOPED_TRACE(name);
    TinyModel model(spec);
    expect_oracle_logits(model, tokens, logits_of(*load(model), tokens));
  }
}

TEST_P(RankTest, UnfusedProjectionsEqualFusedOnes) {
  TinyModel fused;
  ModelSpec spec = fused.spec();
  for (LayerSpec& layer : spec.layers)
    test::attention_of(layer).k.column_order = layer.feed_forward.up.column_order = "identity";
  TinyModel unfused(spec);
  int32_t* order = unfused.read("identity").tensor.as<int32_t>();
  std::iota(order, order + spec.hidden, 0);

  const Tokens tokens = random_tokens(20);
  const std::vector<float> logits = logits_of(*load(unfused), tokens);
  expect_oracle_logits(fused, tokens, logits);
  if (GetParam().kind == BackendKind::cpu) {
    EXPECT_EQ(logits, logits_of(*load(fused), tokens));
  }
}

TEST_P(RankTest, ChunksGiveTheLogitsOfTheWholePrompt) {
  TinyModel model;
  const Tokens tokens = random_tokens(70);
  const std::vector<float> whole = logits_of(*load(model), tokens);
  for (const int chunk : {1, 23, 64}) {
    settings.max_prefill_token_num = chunk;
    const std::vector<float> chunked = logits_of(*load(model), tokens, chunk);
    expect_oracle_logits(model, tokens, chunked);
    EXPECT_TRUE(on_cuda() || chunked == whole);  // CUDA's tiles vary with the batch
  }
}

TEST_P(RankTest, HiddenActivationsBeyondFp16GiveCorrectLogits) {
  TinyModel model;
  for (const char* name : {"layers.1.feed_forward.gate.weight", "layers.1.feed_forward.up.weight"}) {
    const Tensor weight = model.read(name).tensor;
    // Both outputs grow from about 1 to 256, so their product reaches some hundreds of thousands.
    std::for_each_n(weight.as<uint16_t>(), weight.size(), [](uint16_t& w) { w = f32_to_f16(f16_to_f32(w) * 256); });
  }
  const Tokens tokens = random_tokens(12);
  expect_oracle_logits(model, tokens, logits_of(*load(model), tokens));
}

TEST_P(RankTest, DecodingFromTheDevicesOwnTokensFollowsTheOracleWithAndWithoutGraphs) {
  TinyModel model;
  const std::vector<Tokens> prompts{random_tokens(62, 1), random_tokens(1, 2), random_tokens(9, 3),
                                    random_tokens(2, 4),  random_tokens(1, 5), random_tokens(17, 6)};
  for (const bool fast : {true, false}) {
    settings.graphs = settings.overlap = fast;
    const auto rank = load(model);
    EXPECT_EQ(plan.graph_sizes, (on_cuda() && fast ? std::vector<int>{1, 2, 4, 6} : std::vector<int>{}));
    const auto answers = generate(*rank, prompts);
    for (size_t slot = 0; slot < prompts.size(); ++slot) {
      EXPECT_EQ(answers[slot].size(), prompts.size() + 1 - slot);
      expect_oracle_answer(model, prompts[slot], answers[slot]);
    }
  }
}

TEST_P(RankTest, ResultsKeepTheOrderOfAMixedStep) {
  TinyModel model;
  const auto rank = load(model);
  SamplingParams forced, reported;
  forced.biases = {{5, 100, 0}, {6, 200, 50}};  // the second is still banned
  reported.row.logprobs = kMaxLogprobs;
  const Tokens prompt = random_tokens(7), single{42};
  const StepResult result = run(
      *rank, {{sequence_in(4, 0, prompt, reported), sequence_in(0, 0, {1}), sequence_in(2, 0, random_tokens(3), forced),
               sequence_in(5, 0, {1, 2}), sequence_in(3, 0, single, SamplingParams{})},
              {}});
  expect_oracle_answer(model, prompt, result[0].tokens);
  EXPECT_TRUE(result[1].tokens.empty() && result[3].tokens.empty());
  EXPECT_EQ(result[2].tokens.at(0).token, 5);
  expect_oracle_answer(model, single, result[4].tokens);
  EXPECT_TRUE(result[4].best.empty());

  const std::vector<TokenLogprob>& best = result[0].best.at(0);
  ASSERT_EQ(best.size(), kTokenLimit);
  EXPECT_EQ(best[0].token, result[0].tokens.at(0).token);
  for (size_t index = 1; index < best.size(); ++index) EXPECT_GE(best[index - 1].logprob, best[index].logprob);
}

TEST_P(RankTest, EachSampleObeysItsOwnMaskAndASequenceMaySitStepsOut) {
  TinyModel model;
  const auto rank = load(model);
  const auto forced = [](int slot, int position) { return (61 * slot + 29 * position) % kTokenLimit; };
  // Slot 0 is free. The others are each allowed one token, and slot 2 sits out every other step.
  std::vector<Tokens> tokens = {random_tokens(9, 0), random_tokens(1, 1), random_tokens(5, 2)};
  const Tokens free_prompt = tokens[0];
  std::vector<int> lengths = {9, 1, 5};
  std::vector<std::vector<TokenLogprob>> answers(3);
  constexpr int kSteps = 5;
  for (int launched = 0, finished = 0; finished < kSteps;) {
    if (launched < kSteps && launched - finished < plan.steps_in_flight) {
      Step step;
      for (int slot = 0; slot < 3 - launched % 2; ++slot) {
        StepSequence& sequence =
            step.sequences.emplace_back(launched == 0 ? sequence_in(slot, 0, tokens[slot], SamplingParams{})
                                                      : sequence_in(slot, lengths[slot]++, {}, SamplingParams{}));
        if (slot == 0) continue;
        const int32_t token = tokens[slot].emplace_back(forced(slot, lengths[slot]));
        sequence.masks.emplace_back(mask_words(kTokenLimit))[token / 32] = 1u << token % 32;
      }
      rank->launch(step);
      ++launched;
    } else {
      const StepResult result = rank->finish();
      for (size_t slot = 0; slot < result.size(); ++slot) answers[slot].push_back(result[slot].tokens.at(0));
      ++finished;
    }
  }

  expect_oracle_answer(model, free_prompt, answers[0]);
  for (const int slot : {1, 2}) {
    const std::vector<double> logits = naive_logits(model, tokens[slot]);
    size_t position = tokens[slot].size() - answers[slot].size();
    for (const auto& [token, logprob] : answers[slot]) {
      const double* row = &logits[(position - 1) * kVocabulary];
      double total = 0;
      for (int id = 0; id < kVocabulary; ++id) total += std::exp(row[id]);
      ASSERT_EQ(token, tokens[slot][position++]);
      EXPECT_NEAR(logprob, row[token] - std::log(total), 2 * tolerance(logits, model.spec()));
    }
  }
}

TEST_P(RankTest, PenaltiesCountWhatWasGeneratedInThisSlotAndNothingElse) {
  TinyModel model;
  const auto rank = load(model);
  SamplingParams sampling;
  sampling.row.frequency_penalty = 100;
  sampling.biases = {{10, 1000, 0}, {11, 960, 0}, {12, 930, 0}};  // far apart, beside the model's own logits
  const auto resume = [&](const Tokens& history, int prompt_length) {
    StepSequence sequence = sequence_in(2, 0, history, sampling);
    sequence.history = history;
    sequence.prompt_length = prompt_length;
    return Step{{sequence}, {}};
  };
  EXPECT_EQ(run(*rank, resume({12, 10, 11}, 1))[0].tokens.at(0).token, 12);
  EXPECT_EQ(run(*rank, {{sequence_in(2, 3, {}, sampling)}, {}})[0].tokens.at(0).token, 10);

  plan.steps_in_flight = 2;  // the slot changes hands while its counts are on their way
  const auto eager = load_team(test::open_devices(GetParam()), model.spec(), plan, model);
  eager->launch(resume({1, 10}, 1));
  eager->launch(resume({10, 11}, 2));
  EXPECT_EQ(eager->finish()[0].tokens.at(0).token, 11);
  EXPECT_EQ(eager->finish()[0].tokens.at(0).token, 10);
}

TEST_P(RankTest, ReadingAFreedPageFailsThatSequenceAlone) {
  TinyModel model;
  const auto rank = load(model);
  const Tokens prompt = random_tokens(5);
  run(*rank, {{sequence_in(0, 0, prompt), sequence_in(1, 0, prompt)}, {}});
  SamplingParams sampling;
  sampling.row.logprobs = 3;
  const StepSequence stale = sequence_in(0, 5, {8}, sampling);
  const StepResult result = run(*rank, {{stale, sequence_in(1, 5, {8}, sampling)}, {stale.pages[0]}});
  EXPECT_EQ(result[0].tokens.at(0).token, kNotFinite);
  EXPECT_GE(result[1].tokens.at(0).token, 0);
}

TEST_P(RankTest, AStepOutsideThePlanNeverReachesTheDevice) {
  TinyModel model;
  const auto rank = load(model);
  const std::function<void(Step&, StepSequence&)> faults[] = {
      [](Step&, StepSequence& s) { s.tokens[1] = kVocabulary; },
      [](Step&, StepSequence& s) { s.tokens[0] = -1; },
      [](Step&, StepSequence& s) { s.history = {kVocabulary}; },
      [](Step&, StepSequence& s) { s.slot = 6; },
      [](Step&, StepSequence& s) { s.pages[1] = 12; },
      [](Step&, StepSequence& s) { s.pages = {0, 1, 2}; },
      [](Step&, StepSequence& s) { s.start = 63, s.pages = {0}; },
      [](Step&, StepSequence& s) { s.start = INT32_MAX; },
      [](Step&, StepSequence& s) { s.tokens.resize(120); },
      [](Step&, StepSequence& s) { s = sequence_in(0, 0, {1}, SamplingParams{{}, {{kVocabulary, 1, 0}}}); },
      [](Step&, StepSequence& s) { s = sequence_in(0, 0, {1}, SamplingParams{}), s.masks.emplace_back(kVocabulary); },
      [](Step&, StepSequence& s) { s = sequence_in(0, 1, {}, SamplingParams{}), s.drafts = {1}; },
      [](Step& step, StepSequence&) { step.rounds = 1; },
      [](Step& step, StepSequence&) { step.freed_pages = {-1}; },
      [](Step& step, StepSequence&) { step.sequences.resize(7, sequence_in(0, 0, {1})); },
  };
  for (const auto& damage : faults) {
    Step step{{sequence_in(0, 0, {1, 2})}, {}};
    damage(step, step.sequences[0]);
    EXPECT_THROW(rank->launch(step), Error);
  }
  EXPECT_THROW(rank->finish(), Error);
}

TEST_P(RankTest, ThePlanIsExactlyWhatIsAllocatedEvenUnderTheWorstStep) {
  TinyOptions options;
  options.format = {DType::f16, 4, 32, true};
  options.column_orders = true;
  TinyModel model(tiny_spec(options));
  Devices devices = test::open_devices(GetParam(), Checks::off);  // guard bytes are not planned
  Allocator *allocator = &devices.backends.front()->allocator(), *last = &devices.backends.back()->allocator();
  const int64_t opening = allocator->bytes_held();  // already gone when a plan asks what is free
  const auto rank = load(model, std::move(devices));

  SamplingParams sampling;
  sampling.row.logprobs = kMaxLogprobs;
  for (int token = 0; token < kVocabulary; ++token) sampling.biases.push_back({token, 1, 0});
  Step fullest{{sequence_in(0, 0, random_tokens(plan.prefill_chunk), sampling)}, {}};
  for (int slot = 1; slot < plan.max_batch_size; ++slot)
    fullest.sequences.push_back(sequence_in(slot, 0, {1}, sampling));
  for (StepSequence& sequence : fullest.sequences) sequence.masks.emplace_back(mask_words(kTokenLimit), ~0u);
  for (const SequenceResult& result : run(*rank, fullest)) EXPECT_GE(result.tokens.at(0).token, 0);

  const int64_t planned = plan.weights_bytes + plan.workspace_bytes + plan.cache_bytes;
  EXPECT_EQ(allocator->bytes_in_use() - opening, planned);
  EXPECT_EQ(allocator->bytes_held() - opening, planned);
  EXPECT_EQ(allocator->bytes_in_use(Memory::pinned), plan.staging_bytes);
  EXPECT_EQ(allocator->bytes_held(Memory::pinned), plan.staging_bytes);
  EXPECT_EQ(last->bytes_held() - opening, planned);
  EXPECT_THROW(last->reserve(1), OutOfMemoryError);
}

TEST_P(RankTest, AFailureAtAnyTensorOfTheLoadIsAnException) {
  struct Failing : TinyModel {
    using TinyModel::TinyModel;
    HostTensor read(const std::string& name) override {
      require<ModelError>(reads_left-- > 0, "the disk went away");
      return TinyModel::read(name);
    }
    int reads_left = 0;
  };
  TinyOptions options;
  options.layers = 1;
  Failing model(tiny_spec(options));
  constexpr int kTensors = 12;
  for (int reads = 0; reads < kTensors; ++reads) {
    model.reads_left = reads;
    EXPECT_THROW(load(model), ModelError);
  }
  model.reads_left = kTensors;
  EXPECT_NO_THROW(load(model));
}

TEST_P(RankTest, APlanThatCannotRunIsRefused) {
  TinyModel model;
  settings.tp = GetParam().count == 1 ? 2 : 1;
  EXPECT_THROW(load(model), Error);
  settings.tp = GetParam().count;
  settings.rank_memory = {1000};
  EXPECT_THROW(load(model), OutOfMemoryError);
}

TEST_P(RankTest, AnotherThreadMayDriveItAndDestroyItWithAStepInFlight) {
  TinyModel model;
  const Tokens prompt = random_tokens(4);
  std::thread([&, rank = load(model)]() mutable {
    const Step step{{sequence_in(0, 0, prompt, SamplingParams{})}, {}};
    expect_oracle_answer(model, prompt, run(*rank, step)[0].tokens);
    rank->launch(step);
    rank.reset();
  }).join();
}

INSTANTIATE_TEST_SUITE_P(reference, RankTest,
                         testing::Values(Ranks{BackendKind::reference, 1}, Ranks{BackendKind::reference, 4}),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(cpu, RankTest, testing::Values(Ranks{BackendKind::cpu, 1}, Ranks{BackendKind::cpu, 2}),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(cuda, RankTest, testing::Values(Ranks{BackendKind::cuda, 1}, Ranks{BackendKind::cuda, 2}),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace turbo
