#include "turbo/engine/plan/plan.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <sstream>

#include "support/tiny_model.h"
#include "turbo/core/error.h"
#include "turbo/engine/plan/sizer.h"
#include "turbo/ops/kv_layout.h"

namespace turbo {
namespace {

using test::tiny_spec;

constexpr MatrixFormat kAwq{DType::f16, 4, 128, true};

ModelSpec qwen3_32b(MatrixFormat format = kAwq) {
  return tiny_spec({64, 5120, 64, 8, 128, 25600, 151936, 151669, 40960, 0, format, false, true});
}
ModelSpec llama_7b() { return tiny_spec({32, 4096, 32, 32, 128, 11008, 32000, 32000, 4096, 0, {}}); }
ModelSpec smollm2() { return tiny_spec({30, 576, 9, 3, 64, 1536, 49152, 49152, 8192, 0, {}, false, false, true}); }

// Near Qwen3.6-27B, but with as many layers of attention as of DeltaNet.
ModelSpec hybrid() {
  test::TinyOptions options{32, 5120, 24, 4, 256, 17408, 248320, 248320, 262144, 0, kAwq};
  options.delta_net = {16, 48, 128, 128};
  return tiny_spec(options);
}

DeviceDescription card(double gibibytes) { return {BackendKind::cuda, "a card", std::llround(gibibytes * kGiB)}; }
DeviceDescription host(double gibibytes) { return {BackendKind::cpu, "the CPU", std::llround(gibibytes * kGiB)}; }

int64_t pool_tokens(const Plan& plan) { return int64_t{plan.pages - plan.state_blocks} * kPageTokens; }
int64_t left_free(const Plan& plan) {
  return plan.device_bytes - plan.weights_bytes - plan.workspace_bytes - plan.cache_bytes;
}
bool says(const std::string& text, const std::string& part) { return text.find(part) != std::string::npos; }
bool notes(const Plan& plan, const std::string& part) {
  return std::any_of(plan.notes.begin(), plan.notes.end(), [&](const std::string& note) { return says(note, part); });
}

Settings with_flags(Settings settings, const std::string& flags) {
  std::istringstream words(flags);
  for (std::string flag, value; words >> flag >> value;) {
    if (flag == "--session-len") {
      settings.session_len = std::stoi(value);
    } else if (flag == "--max-batch-size") {
      settings.max_batch_size = std::stoi(value);
    } else if (flag == "--max-prefill-token-num") {
      settings.max_prefill_token_num = std::stoi(value);
    } else if (flag == "--cache-max-entry-count") {
      settings.cache_max_entry_count = std::stod(value);
    } else if (flag == "--cache-tokens") {
      settings.cache_tokens = std::stoll(value);
    } else if (flag == "--gpu-memory" && says(value, "MiB")) {
      settings.rank_memory = {std::stoll(value) * kMiB};
    } else if (flag == "--quant-policy") {
      settings.kv_bits = std::stoi(value);
    } else if (flag == "--tp") {
      settings.tp = std::stoi(value);
    } else if (flag == "--pp") {
      settings.pp = std::stoi(value);
    } else if (flag != "--quantize") {
      ADD_FAILURE() << "unknown flag in: " << flags;
    }
  }
  return settings;
}

// For the models above, whose matrices all have whole groups of 32 columns.
ModelSpec quantized_as(const std::string& flags, ModelSpec spec) {
  if (!says(flags, "--quantize")) return spec;
  spec.embedding = spec.head.format = {DType::f16, 8, 32, false};
  const MatrixFormat format = says(flags, "int8") ? spec.embedding : MatrixFormat{DType::f16, 4, 32, true};
  for (auto& [mixer, f] : spec.layers) {
    AttentionSpec& a = std::get<AttentionSpec>(mixer);
    for (ProjectionSpec* projection : {&a.q, &a.k, &a.v, &a.o, &f.gate, &f.up, &f.down}) projection->format = format;
  }
  return spec;
}

std::vector<SmallerModel> smaller_than(const ModelSpec& spec) {
  std::vector<SmallerModel> smaller;
  if (test::attention_of(spec.layers.back()).q.format.quantized()) return smaller;
  for (const char* flags : {"--quantize int8", "--quantize int4"})
    smaller.push_back({flags, quantized_as(flags, spec)});
  return smaller;
}

Plan plan_for(const ModelSpec& spec, const DeviceDescription& device, const std::string& flags = "") {
  return make_plan(spec, with_flags({}, flags), device, smaller_than(spec));
}

TEST(Plan, Qwen3At4BitsKeepsEveryDefaultOnA32GibCard) {
  const Plan plan = plan_for(qwen3_32b(), card(31.7));
  ASSERT_TRUE(plan.fits) << plan.refusal;
  EXPECT_TRUE(plan.notes.empty());
  // The checkpoint has 31.2 billion weights of 4 bits, with 20 bits a group, and two fp16 tables.
  const double stored = 64.0 * 5120 * (10240 + 8192 + 3 * 25600) * (4 + 20 / 128.0) / 8 + 2 * 151936.0 * 5120 * 2;
  EXPECT_NEAR(plan.weights_bytes, stored, 0.03 * stored);
  EXPECT_EQ(plan.kv_bytes_per_token, 64 * 8 * 128 * 2 * 2);
  EXPECT_EQ(plan.session_len, 40960);
  EXPECT_EQ(plan.max_batch_size, 128);
  EXPECT_EQ(plan.prefill_chunk, 8192);
  EXPECT_EQ(plan.busy_prefill_chunk, 512);
  EXPECT_EQ(plan.steps_in_flight, 2);
  EXPECT_EQ(plan.graph_sizes, (std::vector<int>{1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128}));
}

TEST(Plan, TheCacheTakesAllOfACardButItsMargin) {
  for (const bool display : {false, true}) {
    DeviceDescription device = card(32);
    device.cards = {{device.free_bytes, display}};
    const Plan plan = plan_for(qwen3_32b(), device);
    const int64_t margin = display ? 1536 * kMiB : 512 * kMiB;
    EXPECT_GE(left_free(plan), margin);
    EXPECT_LT(left_free(plan), margin + kPageTokens * plan.kv_bytes_per_token);
  }
}

TEST(Plan, Qwen3At4BitsStartsOnA22GibCardWithLessContext) {
  const Plan plan = plan_for(qwen3_32b(), card(21.7));
  ASSERT_TRUE(plan.fits) << plan.refusal;
  EXPECT_GE(plan.session_len, 8192);
  EXPECT_LT(plan.session_len, 40960);
  EXPECT_TRUE(notes(plan, "session_len was lowered from the model's 40960"));
  EXPECT_EQ(plan_for(qwen3_32b(), card(80), "--gpu-memory 22528MiB").pages, plan_for(qwen3_32b(), card(22)).pages);
}

TEST(Plan, SettingsGiveWayInOrderAsMemoryShrinks) {
  const ModelSpec spec = qwen3_32b();
  std::vector<int> stages;
  for (double size = 24; size > 18; size -= 1 / 32.0) {
    const Plan plan = plan_for(spec, card(size));
    const int stage = !plan.fits                  ? 4
                      : plan.session_len < 8192   ? 3
                      : plan.max_batch_size < 128 ? 2
                      : plan.prefill_chunk < 8192 ? 1
                                                  : 0;
    if (stages.empty() || stages.back() != stage) stages.push_back(stage);
    if (!plan.fits) continue;
    EXPECT_TRUE(stage != 0 || plan.session_len == pool_tokens(plan));
    EXPECT_TRUE(stage < 1 || plan.session_len <= 8192);
    EXPECT_TRUE(stage < 2 || plan.prefill_chunk <= 512);
    EXPECT_TRUE(stage < 3 || plan.max_batch_size == 1);
    EXPECT_EQ(notes(plan, "max_batch_size was lowered"), stage >= 2);
    EXPECT_TRUE(stage != 1 || notes(plan, "max_prefill_token_num was lowered"));
  }
  EXPECT_EQ(stages, (std::vector<int>{0, 1, 2, 3, 4}));
}

TEST(Plan, AFractionIsOfWhatTheWeightsLeaveOnEachRank) {
  const std::string flags = "--tp 4 --session-len 32000 --cache-max-entry-count 0.7";
  const Plan plan = plan_for(qwen3_32b({}), card(21.7), flags);
  ASSERT_TRUE(plan.fits) << plan.refusal;
  EXPECT_EQ(plan.session_len, 32000);
  EXPECT_EQ(plan.kv_bytes_per_token, 64 * 2 * 128 * 2 * 2);
  EXPECT_NEAR(plan.cache_bytes, 0.7 * (plan.device_bytes - plan.weights_bytes), kPageTokens * plan.kv_bytes_per_token);
  EXPECT_FALSE(plan_for(qwen3_32b({}), card(10.7), flags).fits);
}

TEST(Plan, MoreRanksAreSuggestedOnlyWhereThereAreCardsForThem) {
  DeviceDescription device = card(21.7);
  const auto with = [&](int cards, const char* flags = "") {
    device.cards.assign(cards, {device.free_bytes});
    return plan_for(qwen3_32b({}), device, flags).suggestions;
  };
  EXPECT_EQ(with(8), (std::vector<std::string>{"--tp 4", "--pp 3", "--quantize int4"}));
  EXPECT_TRUE(says(with(2).at(0), "--quantize"));
  device.free_bytes = card(18).free_bytes;
  EXPECT_TRUE(says(with(4, "--session-len 40000").at(0), "--tp 4 --session-len "));
}

TEST(Plan, ActOrderRanksEachHoldLittleMoreThanTheirShare) {
  ModelSpec reordered = qwen3_32b();
  for (LayerSpec& layer : reordered.layers) {
    test::attention_of(layer).o.column_order = layer.feed_forward.down.column_order = "order";
  }
  EXPECT_LT(plan_for(reordered, card(22), "--tp 4").weights_bytes,
            1.1 * plan_for(qwen3_32b(), card(22), "--tp 4").weights_bytes);
}

TEST(Plan, ALargeFractionStillLeavesRoomForKernelsAndGraphs) {
  const Plan plan = plan_for(qwen3_32b(), card(32), "--cache-max-entry-count 0.95");
  ASSERT_TRUE(plan.fits) << plan.refusal;
  EXPECT_LT(plan.prefill_chunk, 8192);
  EXPECT_EQ(plan.session_len, 40960);
  EXPECT_GT(left_free(plan), 128 * kMiB);
  EXPECT_FALSE(plan_for(qwen3_32b(), card(32), "--cache-max-entry-count 0.995").fits);
}

TEST(Plan, ASmallGivenCacheCapsTheSessionAndSaysSo) {
  const Plan hundredth = plan_for(llama_7b(), card(21.7), "--cache-max-entry-count 0.01");
  ASSERT_TRUE(hundredth.fits) << hundredth.refusal;
  EXPECT_EQ(hundredth.session_len, 128);  // a hundredth of 9.1 GiB, at 32 MiB a page
  EXPECT_EQ(hundredth.max_batch_size, 128);
  EXPECT_TRUE(notes(hundredth, "lowered from the model's 4096 to 128"));

  const Plan given = plan_for(smollm2(), host(8), "--cache-tokens 1000 --session-len 4096");
  ASSERT_TRUE(given.fits) << given.refusal;
  EXPECT_EQ(given.pages, 16);
  EXPECT_EQ(given.session_len, 1024);
  EXPECT_TRUE(notes(given, "session_len is 1024, NOT the 4096 that was given"));
}

TEST(Plan, AGivenSessionThatMemoryCannotHoldIsRefusedWithTheBreakdown) {
  const Plan plan = plan_for(qwen3_32b(), card(21.7), "--session-len 32000");
  ASSERT_FALSE(plan.fits);
  for (const std::string& part : {format_bytes(plan.weights_bytes) + " of weights", format_bytes(plan.device_bytes),
                                  std::string("of cache (32000 tokens)"), std::string("\n  --session-len ")}) {
    EXPECT_TRUE(says(plan.refusal, part)) << plan.refusal;
  }
}

TEST(Plan, QuantisingIsSuggestedOnlyForDenseWeightsThatCannotFit) {
  using Flags = std::vector<std::string>;
  EXPECT_EQ(plan_for(llama_7b(), card(10.7)).suggestions, (Flags{"--quantize int8", "--quantize int4"}));
  EXPECT_EQ(plan_for(llama_7b(), card(7)).suggestions, Flags{"--quantize int4"});
  EXPECT_EQ(plan_for(llama_7b(), card(6)).suggestions, Flags{"--quantize int4 --quant-policy 8"});
  EXPECT_EQ(plan_for(llama_7b(), card(16), "--gpu-memory 10000MiB").suggestions, Flags{"--gpu-memory 16384MiB"});
  const Plan hopeless = plan_for(qwen3_32b(), card(16));
  EXPECT_TRUE(hopeless.suggestions.empty());
  EXPECT_TRUE(says(hopeless.refusal, "a smaller model, or more free memory"));
}

TEST(Plan, ASmallerCacheFormatIsSuggestedWithTheMostBitsThatFit) {
  const auto suggests = [](const char* flags, const char* suggestion) {
    const std::vector<std::string> found = plan_for(qwen3_32b(), card(23), flags).suggestions;
    return std::count(found.begin(), found.end(), suggestion) == 1;
  };
  EXPECT_TRUE(suggests("--session-len 24000", "--quant-policy 8"));
  EXPECT_FALSE(suggests("--session-len 24000", "--quant-policy 4"));
  EXPECT_TRUE(suggests("--session-len 40000", "--quant-policy 4"));
}

TEST(Plan, TheEmbeddingLeavesTheCardOnlyWhereThatHelpsAndTheHostHasRoom) {
  const auto with = [](double card_size, double host_size, const char* flags = "", ModelSpec spec = qwen3_32b()) {
    DeviceDescription device = card(card_size);
    device.host_bytes = host(host_size).free_bytes;
    return plan_for(spec, device, flags);
  };
  EXPECT_EQ(with(32, 64).host_embedding_bytes, 0);
  EXPECT_EQ(with(22, 64, "--cache-tokens 4096").host_embedding_bytes, 0);

  const Plan moved = with(22, 64), kept = with(22, 3);
  EXPECT_NEAR(moved.host_embedding_bytes, 151936.0 * 5120 * 2, 2 * kMiB);
  EXPECT_EQ(moved.weights_bytes + moved.host_embedding_bytes, kept.weights_bytes);
  EXPECT_GT(moved.session_len, kept.session_len);
  EXPECT_TRUE(notes(kept, "could leave the card if the host had"));

  EXPECT_TRUE(with(18, 64).fits);
  EXPECT_TRUE(says(with(18, 3).refusal, "could leave the card if the host had"));
  // Each rank pins a copy.
  EXPECT_GT(with(12, 5).host_embedding_bytes, 0);
  EXPECT_EQ(with(12, 5, "--tp 2").host_embedding_bytes, 0);

  ModelSpec tied = qwen3_32b();
  tied.tied = true;
  EXPECT_EQ(with(20, 64, "", tied).host_embedding_bytes, 0);
}

TEST(Plan, ASessionHasItsStateBesideItsPages) {
  const Plan given = plan_for(hybrid(), card(32), "--cache-tokens 1000");
  ASSERT_TRUE(given.fits) << given.refusal;
  ASSERT_GT(given.state_blocks, 1);
  EXPECT_EQ(given.pages, 16 + given.state_blocks);
  EXPECT_EQ(given.session_len, 1024);
  EXPECT_EQ(given.requests_at_once(1024), 1);
  EXPECT_EQ(given.requests_at_once(1025), 0);

  // The longest session that memory allows still leaves room for two snapshots.
  const Plan chosen = plan_for(hybrid(), card(20));
  ASSERT_LT(chosen.session_len, 262144);
  EXPECT_EQ(chosen.pages, chosen.session_len / kPageTokens + 3 * chosen.state_blocks);
  EXPECT_EQ(chosen.requests_at_once(8000), chosen.pages / (125 + chosen.state_blocks));

  const Plan stateless = plan_for(hybrid(), card(32), "--cache-max-entry-count 0.001");
  EXPECT_FALSE(stateless.fits);
  EXPECT_TRUE(says(stateless.refusal, "and a recurrent state")) << stateless.refusal;
}

TEST(Plan, ACpuMustAlsoHoldTheLargestTensorWhileItLoads) {
  const Plan roomy = plan_for(llama_7b(), host(64));
  EXPECT_EQ(roomy.loading_bytes, 32000 * 4096 * 2);
  DeviceDescription device = host(0);
  device.free_bytes = roomy.weights_bytes + roomy.loading_bytes;
  EXPECT_TRUE(plan_for(llama_7b(), device, "--cache-tokens 64 --max-batch-size 1").fits);
  --device.free_bytes;
  EXPECT_TRUE(says(plan_for(llama_7b(), device, "--cache-tokens 64 --max-batch-size 1").refusal, "loading takes"));
}

TEST(Plan, ACpuGivesTheCacheAtMostAQuarter) {
  const Plan plan = plan_for(smollm2(), host(4));
  EXPECT_NEAR(plan.cache_bytes, kGiB, kPageTokens * plan.kv_bytes_per_token);
  EXPECT_LE(plan.cache_bytes, kGiB);
  EXPECT_EQ(plan.max_batch_size, 64);
  EXPECT_EQ(plan.prefill_chunk, 512);
  EXPECT_EQ(plan.steps_in_flight, 1);
  EXPECT_TRUE(plan.graph_sizes.empty());

  // Where the quarter is what binds, a smaller batch would not help.
  const Plan small = plan_for(smollm2(), host(0.6));
  EXPECT_LT(small.session_len, 8192);
  EXPECT_EQ(small.max_batch_size, 64);
}

TEST(Plan, ATinyModelDoesNotTakeAWholeCard) {
  for (const char* flags : {"", "--cache-max-entry-count 0.8"}) {
    const Plan plan = plan_for(tiny_spec(), card(32), flags);
    EXPECT_GT(pool_tokens(plan), 128 * 512);
    EXPECT_LT(plan.cache_bytes, kGiB);
    EXPECT_EQ(plan.prefill_chunk, 512);
    EXPECT_EQ(notes(plan, "less than cache_max_entry_count allows"), *flags != 0);
  }
}

TEST(Plan, AdviceLeavesAUsefulContextIfAnyCan) {
  int cramped = 0, roomy = 0;
  for (double size = 12.5; size < 16; size += 0.25) {
    const Plan plan = plan_for(llama_7b(), card(size), "--max-batch-size 2048");
    for (const std::string& flags : plan.suggestions) {
      const Settings settings = with_flags({}, "--max-batch-size 2048 " + flags);
      EXPECT_EQ(make_plan(quantized_as(flags, llama_7b()), settings, card(size)).session_len, 4096) << flags;
      ++roomy;
    }
  }
  for (double size = 4; size < 5.5; size += 0.125) {
    const Plan plan = plan_for(llama_7b(), card(size));
    if (!says(plan.refusal, "but with a short context")) continue;
    const ModelSpec smallest = quantized_as("--quantize int4", llama_7b());
    EXPECT_LT(plan_for(smallest, card(size), "--quant-policy 4").session_len, 4096);
    ++cramped;
  }
  EXPECT_GT(roomy, 0);
  EXPECT_GT(cramped, 0);
}

DeviceDescription cards(const std::vector<double>& gibibytes) {
  DeviceDescription device{BackendKind::cuda, "some cards"};
  for (const double size : gibibytes) device.cards.push_back({card(size).free_bytes, false, 256 * kMiB});
  return device;
}

std::vector<int64_t> layers_of(const Plan& plan) {
  std::vector<int64_t> counts;
  for (const StagePlan& stage : plan.stages) counts.push_back(stage.layers.count);
  return counts;
}

TEST(PipelinePlan, TheStagesShareTheWeightsAndEachEndHasItsTable) {
  const Plan whole = plan_for(qwen3_32b(), card(80)), plan = plan_for(qwen3_32b(), cards({12, 24, 12}), "--pp 3");
  ASSERT_TRUE(plan.fits) << plan.refusal;
  const double table = 151936.0 * 5120 * 2, layer = (whole.weights_bytes - 2 * table) / 64;
  for (int index = 0; index < 3; ++index) {
    const StagePlan& stage = plan.stages[index];
    EXPECT_NEAR(stage.weights_bytes, stage.layers.count * layer + (index == 1 ? 0 : table), 4 * kMiB);
    EXPECT_EQ(stage.kv_bytes_per_token, stage.layers.count * 8 * 128 * 2 * 2);
  }
  EXPECT_EQ(plan.steps_in_flight, 3);
  EXPECT_EQ(plan.prefill_chunk, 1024);
  EXPECT_GT(plan.drafts.token_cost, 0);
}

TEST(PipelinePlan, WithMemoryToSpareTheStagesTakeAsLongAsEachOther) {
  using Counts = std::vector<int64_t>;
  // The head is as large as six layers, and counts half.
  const Counts counts = layers_of(plan_for(qwen3_32b(), cards({20, 80, 40, 20}), "--pp 4 --cache-tokens 8192"));
  for (int stage = 0; stage < 4; ++stage) EXPECT_NEAR(counts[stage] + (stage == 3 ? 3 : 0), 67 / 4.0, 1);
  EXPECT_EQ(layers_of(plan_for(llama_7b(), cards({80, 20}), "--pp 2 --cache-tokens 8192")), (Counts{16, 16}));
  EXPECT_GT(layers_of(plan_for(llama_7b(), cards({80, 20}), "--pp 2")).front(), 24);
}

TEST(PipelinePlan, NcclTakesRoomOnlyWithTp) {
  EXPECT_EQ(plan_for(llama_7b(), cards({16, 16}), "--pp 2").device_bytes, 16 * kGiB);
  EXPECT_EQ(plan_for(llama_7b(), cards({16, 16}), "--tp 2").device_bytes, 16 * kGiB - 256 * kMiB);
}

TEST(PipelinePlan, NoSplitHoldsMuchMoreThanTheOneChosen) {
  std::mt19937 random(3);
  ModelSpec spec = hybrid();
  spec.layers.resize(9);  // so that some stages have no attention
  spec.vocabulary = spec.token_limit = 32000;
  int fitted = 0;
  for (int trial = 0; trial < 60; ++trial) {
    SCOPED_TRACE(trial);
    spec.tied = random() % 2;
    Settings settings = with_flags({}, "--pp 3 --session-len 8192 --max-batch-size 128 --max-prefill-token-num 512");
    settings.tp = 1 + random() % 2;
    if (random() % 3 == 0) settings.cache_max_entry_count = 0.2;
    std::vector<double> sizes;
    for (int rank = 0; rank < settings.ranks(); ++rank) sizes.push_back(1.3 + random() % 100 / 40.0);
    DeviceDescription device = cards(sizes);
    device.cards[0].drives_display = random() % 4 == 0;

    const Census census(spec, settings, device.kind);
    int most = 0;
    for (int second = 1; second < 8; ++second) {
      for (int third = second + 1; third < 9; ++third) {
        const Split split{{0, second}, {second, third - second}, {third, 9 - third}};
        const Plan other = Sizer(spec, settings, device, census, split, false).fit();
        if (other.fits) most = std::max(most, other.pages);
      }
    }
    const Plan plan = make_plan(spec, settings, device);
    EXPECT_GE(plan.fits ? plan.pages : 0, 0.9 * most);
    if (!plan.fits) continue;
    ++fitted;
    for (int rank = 0; rank < settings.ranks(); ++rank) {
      const StagePlan& stage = plan.stages[rank / settings.tp];
      const CardRoom& own = device.cards[rank];
      const int64_t margin = settings.cache_given() ? stage.driver_bytes : (own.drives_display ? 1536 : 512) * kMiB;
      EXPECT_LE(stage.weights_bytes + stage.workspace_bytes + plan.pages * stage.block_bytes + margin,
                own.free_bytes - (settings.tp > 1 ? own.nccl_bytes : 0));
    }
  }
  EXPECT_GT(fitted, 20);
}

TEST(Plan, SettingsThatMakeNoSenseAreRefusedByName) {
  for (std::string flags : {"--session-len 0", "--max-batch-size -1", "--max-prefill-token-num 0", "--cache-tokens 0",
                            "--cache-max-entry-count 1", "--cache-max-entry-count nan", "--gpu-memory 0MiB", "--tp 0",
                            "--tp 3", "--pp 0", "--pp 3"}) {
    try {
      plan_for(tiny_spec(), card(32), flags);
      ADD_FAILURE() << flags;
    } catch (const Error& error) {
      std::replace(flags.begin(), flags.end(), '-', '_');
      EXPECT_TRUE(says(error.what(), flags.substr(2, flags.find(' ') - 2) + ":")) << error.what();
    }
  }
}

TEST(Plan, AnySettingsAreKeptOrRefusedWithAdviceThatWorks) {
  std::mt19937 random(7);
  const auto maybe = [&](auto& setting, std::initializer_list<std::decay_t<decltype(*setting)>> values) {
    if (random() % 2) setting = values.begin()[random() % values.size()];
  };
  const std::vector<ModelSpec> specs{qwen3_32b(), llama_7b(), smollm2(), tiny_spec(), hybrid()};
  int fitted = 0, advised = 0;
  for (int trial = 0; trial < 300; ++trial) {
    SCOPED_TRACE(trial);
    const ModelSpec& spec = specs[random() % specs.size()];
    const double size = 1 + random() % 40;
    DeviceDescription device = random() % 3 ? card(size) : host(size);
    device.host_bytes = random() % 16 * kGiB;
    Settings settings;
    if (random() % 4 == 0) settings.pp = 2;
    maybe(settings.session_len, {1, 100, 4096, 32000, 1 << 24, INT32_MAX});
    maybe(settings.max_batch_size, {1, 7, 256, 4096, INT32_MAX});
    maybe(settings.max_prefill_token_num, {1, 33, 8192, 1 << 20, INT32_MAX});
    maybe(settings.cache_max_entry_count, {1e-9, 0.01, 0.5, 0.999});
    if (random() % 2) maybe(settings.cache_tokens, {1, 5000, 1 << 30, INT64_MAX});
    std::optional<int64_t> gpu_memory;
    if (random() % 2) maybe(gpu_memory, {1, 2 * kGiB, 20 * kGiB, INT64_MAX});
    if (gpu_memory) settings.rank_memory = {*gpu_memory};

    const Plan plan = make_plan(spec, settings, device, smaller_than(spec));
    if (!plan.fits) {
      EXPECT_FALSE(plan.suggestions.empty() && plan_for(spec, device, concat("--pp ", settings.pp)).fits)
          << plan.refusal;
      for (const std::string& flags : plan.suggestions) {
        EXPECT_TRUE(make_plan(quantized_as(flags, spec), with_flags(settings, flags), device).fits) << flags;
        ++advised;
      }
      continue;
    }
    ++fitted;
    EXPECT_LE(plan.device_bytes, std::min(device.free_bytes, gpu_memory.value_or(INT64_MAX)));
    EXPECT_GE(left_free(plan), plan.margin_bytes + (device.kind == BackendKind::cpu ? plan.staging_bytes : 0));
    EXPECT_LE(plan.session_len, pool_tokens(plan));
    EXPECT_GE(plan.step_tokens, std::max(plan.max_batch_size, plan.prefill_chunk));
    EXPECT_EQ(plan.max_batch_size, settings.max_batch_size.value_or(plan.max_batch_size));
    EXPECT_TRUE(plan.session_len == settings.session_len.value_or(spec.context) || notes(plan, "session_len"));
    EXPECT_TRUE(plan.prefill_chunk == settings.max_prefill_token_num.value_or(plan.prefill_chunk) ||
                notes(plan, "max_prefill_token_num"));
    EXPECT_TRUE(!settings.cache_tokens || pool_tokens(plan) == round_up(*settings.cache_tokens, kPageTokens));
    EXPECT_TRUE(plan.graph_sizes.empty() || plan.graph_sizes.back() == plan.max_batch_size);
  }
  EXPECT_GT(fitted, 50);
  EXPECT_GT(advised, 50);
}

}  // namespace
}  // namespace turbo
