#include "turbo/check/attention.h"
#include "turbo/core/error.h"

namespace turbo::check {
namespace {

constexpr Turn kPad{kPadding, 1};

void add_shapes(std::vector<AttentionCase>& cases) {
  const std::vector<Turn> decode = {{0, 1}, {62, 1}, {63, 1}, kPad, {64, 1}, {128, 1}, {200, 1}};
  const std::vector<Turn> prefill = {{0, 65}, {0, 1}, {0, 17}, {63, 2}, {100, 33}};
  const struct {
    int heads, kv_heads, head_dim;
  } shapes[] = {{2, 2, 64},  {9, 3, 64},  {16, 1, 64},  {35, 1, 64}, {1, 1, 128}, {8, 2, 128},
                {7, 1, 128}, {8, 1, 128}, {17, 1, 128}, {2, 2, 256}, {6, 1, 256}, {4, 2, 16},
                {2, 1, 8},   {3, 1, 80},  {2, 2, 96},   {2, 1, 136}};
  for (const auto& [heads, kv_heads, head_dim] : shapes) {
    const std::string shape = concat("_", heads, "q_", kv_heads, "kv_d", head_dim);
    cases.push_back({"decode" + shape, heads, kv_heads, head_dim, decode});
    cases.push_back({"prefill" + shape, heads, kv_heads, head_dim, prefill});
  }
}

void add_lengths(std::vector<AttentionCase>& cases) {
  for (const int head_dim : {64, 128, 256}) {
    const auto add = [&](const char* name, std::vector<Turn> turns) {
      cases.push_back({concat(name, "_d", head_dim), 3, 1, head_dim, std::move(turns)});
    };
    add("first_token", {{0, 1}});
    add("whole_prompts", {{0, 63}, {0, 64}, {0, 129}});
    add("chunks", {{64, 64}, {127, 130}, {1, 63}});
    add("mixed", {{70, 1}, kPad, {5, 1}, kPad, {30, 40}, {90, 1}, {0, 3}});
    add("long_decode", {{3000, 1}});
    add("long_and_short_decode", {{2, 1}, {1535, 1}, kPad, {1024, 1}});
    add("chunk_after_long_history", {{1100, 9}});
  }
  AttentionCase crowd{"decode_of_70_sequences", 4, 2, 64, {}};
  for (int i = 0; i < 70; ++i) crowd.turns.push_back(i % 9 == 8 ? kPad : Turn{i * 37 % 150, 1});
  cases.push_back(crowd);
  // More tiles of rows than a card has multiprocessors, some of them empty.
  AttentionCase prompts{"prefill_of_30_sequences", 16, 8, 8, {}};
  for (int i = 0; i < 30; ++i) prompts.turns.push_back({i % 10 == 3 ? 130 : i % 3, 2 + i * 7 % 12});
  cases.push_back(prompts);
  cases.push_back({"decode_at_position_40000", 2, 1, 64, {{40000, 1}}});
}

void add_windows(std::vector<AttentionCase>& cases) {
  for (const int window : {1, 17, 64, 65, 200}) {
    const std::vector<Turn> turns = {{window - 1, 1}, {window, 1}, {383, 1}, {900, 1}, {0, 140}, {250, 70}};
    cases.push_back({concat("window_", window), 2, 1, window % 2 ? 64 : 128, turns, window});
  }
  cases.push_back({"window_at_large_positions", 4, 2, 128, {{131071, 1}, {40000, 70}}, 100});
}

void add_variants(std::vector<AttentionCase>& cases) {
  for (const int head_dim : {64, 80, 128, 256}) {
    const auto add = [&](const char* name) -> AttentionCase& {
      cases.push_back({concat(name, "_d", head_dim), 4, 2, head_dim, {{300, 1}, kPad, {50, 30}}});
      return cases.back();
    };
    add("qk_norm").qk_norm = true;
    add("sharp_scores").sharpness = 12;
    add("gated").gated = true;
    AttentionCase& multimodal = add("multimodal_rope");
    multimodal.multimodal = true;
    multimodal.frequencies = head_dim == 256 ? 32 : 0;
    AttentionCase& partial = add("partial_scaled_rope");
    partial.frequencies = head_dim / 8 + 1;
    partial.rope_scale = 1.25f;
    partial.qk_norm = head_dim > 100;
    AttentionCase& huge = add("products_beyond_fp16");
    huge.frequencies = head_dim / 4;
    huge.huge_products = true;
  }
}

// Rows that fill one tile of 16 or several, and new tokens on both sides of a step, a page and a split.
void add_drafts(std::vector<AttentionCase>& cases, int bits) {
  const auto add = [&](const char* name, int heads, int kv_heads, int head_dim, std::vector<Turn> turns) -> auto& {
    AttentionCase& added = cases.emplace_back(AttentionCase{concat(name, "_", heads, "q_d", head_dim, "_kv", bits),
                                                            heads, kv_heads, head_dim, std::move(turns)});
    added.bits = bits;
    added.unturned = bits != 16;
    added.drafts = true;
    return added;
  };
  add("drafts", 2, 2, 64, {{0, 8}, {61, 7}, kPad, {31, 2}, {64, 1}});
  add("drafts", 7, 1, 128, {{30, 8}, {5, 1}, kPad, {126, 3}});
  add("long_drafts", 6, 1, 256, {{605, 4}, {15, 2}}).gated = true;
  add("drafts_in_a_window", 6, 2, 80, {{14, 8}, {76, 5}}).window = 3;
  if (bits != 16) return;
  AttentionCase& full = add("long_drafts", 16, 2, 128, {{1021, 8}, {700, 3}});
  full.qk_norm = full.multimodal = true;
}

// What differs with 8 and 4 bits: the tiles' order, the rotation's span, and groups that a head only partly fills.
void add_quantized(std::vector<AttentionCase>& cases, int bits) {
  const auto add = [&](const char* name, int heads, int kv_heads, int head_dim, std::vector<Turn> turns) -> auto& {
    AttentionCase& added = cases.emplace_back(
        AttentionCase{concat(name, "_d", head_dim, "_kv", bits), heads, kv_heads, head_dim, std::move(turns)});
    added.bits = bits;
    added.unturned = true;
    return added;
  };
  for (const int head_dim : {64, 128, 256}) {
    add("decode", 6, 2, head_dim, {{0, 1}, {8, 1}, {15, 1}, {16, 1}, {63, 1}, kPad, {64, 1}, {161, 1}});
    add("prefill", 6, 2, head_dim, {{0, 65}, {0, 1}, {0, 17}, {63, 2}, {100, 33}});
    add("long_decode", 3, 1, head_dim, {{1100, 1}});
    add("window", 2, 1, head_dim, {{16, 1}, {17, 1}, {200, 1}, {0, 40}, {90, 50}}).window = 17;
    AttentionCase& turned = add("rope_and_norm", 4, 2, head_dim, {{70, 1}, kPad, {50, 30}});
    turned.unturned = false;
    turned.qk_norm = true;
    turned.frequencies = head_dim / 8;
  }
  for (const int head_dim : {8, 16, 80, 96, 136}) {
    add("mixed", 3, 1, head_dim, {{70, 1}, kPad, {30, 40}, {0, 3}}).gated = head_dim > 80;
  }
  add("many_heads", 34, 2, 64, {{40, 1}, {0, 130}});  // enough for a thread of RopeAndCache to take several
  add("sharp_scores", 4, 2, 128, {{300, 1}, {50, 30}}).sharpness = 12;
}

}  // namespace

std::vector<AttentionCase> attention_cases() {
  std::vector<AttentionCase> cases;
  add_shapes(cases);
  add_lengths(cases);
  add_windows(cases);
  add_variants(cases);
  for (const int bits : {8, 4}) add_quantized(cases, bits);
  for (const int bits : {16, 8, 4}) add_drafts(cases, bits);
  return cases;
}

}  // namespace turbo::check
