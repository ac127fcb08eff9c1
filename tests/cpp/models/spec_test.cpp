#include "turbo/models/spec.h"

#include <gtest/gtest.h>

#include <cmath>
#include <functional>

#include "support/tiny_model.h"
#include "turbo/core/error.h"

namespace turbo {
namespace {

std::string complaint(const std::function<void(ModelSpec&)>& damage) {
  ModelSpec spec = test::tiny_spec();
  damage(spec);
  try {
    validate(spec);
  } catch (const ModelError& error) {
    return error.what();
  }
  return "";
}

TEST(Spec, ASoundOneIsAccepted) {
  EXPECT_EQ(complaint([](ModelSpec&) {}), "");
}

TEST(Spec, AFaultIsRefusedByTheNameOfItsField) {
  const std::pair<const char*, std::function<void(ModelSpec&)>> faults[] = {
      {"vocabulary:", [](ModelSpec& spec) { spec.vocabulary = 0; }},
      {"token_limit:", [](ModelSpec& spec) { spec.token_limit = spec.vocabulary + 1; }},
      {"hidden:", [](ModelSpec& spec) { spec.hidden = 60; }},
      {"hidden:", [](ModelSpec& spec) { spec.hidden = 1 << 30; }},
      {"context:", [](ModelSpec& spec) { spec.context = -1; }},
      {"layers:", [](ModelSpec& spec) { spec.layers.clear(); }},
      {"norm_epsilon:", [](ModelSpec& spec) { spec.norm_epsilon = NAN; }},
      {"rope.scale:", [](ModelSpec& spec) { spec.rope.scale = 0; }},
      {"rope.frequencies:", [](ModelSpec& spec) { spec.rope.frequencies[1] = INFINITY; }},
      {"rope.frequencies:", [](ModelSpec& spec) { spec.rope.frequencies.push_back(1); }},
      {"embedding:", [](ModelSpec& spec) { spec.embedding.dtype = DType::i32; }},
      {"head:", [](ModelSpec& spec) { spec.tied = spec.head.bias = true; }},
      {"layers.1.attention.heads:", [](ModelSpec& spec) { test::attention_of(spec.layers[1]).heads = INT32_MAX; }},
      {"layers.1.attention.kv_heads:", [](ModelSpec& spec) { test::attention_of(spec.layers[1]).kv_heads = 0; }},
      {"layers.1.attention.kv_heads:", [](ModelSpec& spec) { test::attention_of(spec.layers[1]).kv_heads = 3; }},
      {"layers.0.attention.head_dim:", [](ModelSpec& spec) { test::attention_of(spec.layers[0]).head_dim = 512; }},
      {"layers.0.attention.window:", [](ModelSpec& spec) { test::attention_of(spec.layers[0]).window = -1; }},
      {"layers.0.attention.k:",
       [](ModelSpec& spec) { test::attention_of(spec.layers[0]).k.format = {DType::f16, 4, 128}; }},
      {"layers.1.feed_forward.width:", [](ModelSpec& spec) { spec.layers[1].feed_forward.width = 100; }},
      {"layers.1.feed_forward.down:", [](ModelSpec& spec) { spec.layers[1].feed_forward.down.format.bits = 3; }},
  };
  for (const auto& [field, damage] : faults) {
    EXPECT_NE(complaint(damage).find(field), std::string::npos) << field << " is not in: " << complaint(damage);
  }
}

}  // namespace
}  // namespace turbo
