#include "turbo/engine/run/kernel_check.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "turbo/core/error.h"
#include "turbo/models/delta_net.h"
#include "turbo/weights/slice.h"

namespace turbo {
namespace {

using namespace check;

// What the model's products do with one matrix format.
struct FormatUse {
  MatrixFormat format;
  std::set<Output> outputs{};
  bool bias = false;
  bool reordered = false;
  int tokens = 0;  // the most
};

std::vector<FormatUse> format_uses(const ModelSpec& spec, const Plan& plan) {
  std::vector<FormatUse> uses;
  const auto add = [&uses](const ProjectionSpec& projection, Output output, int tokens) {
    auto use = std::find_if(uses.begin(), uses.end(), [&](const auto& it) { return it.format == projection.format; });
    if (use == uses.end()) use = uses.insert(use, {projection.format});
    use->outputs.insert(output);
    use->bias |= projection.bias;
    use->reordered |= !projection.column_order.empty();
    use->tokens = std::max(use->tokens, tokens);
  };
  if (const std::optional<VisionSpec>& vision = spec.vision) {
    const int rows = plan.limits.tokens;
    add({vision->patch_embedding, false, ""}, Output::store, rows);
    for (const auto& [q, k, v, o, up, down] : vision->layers) {
      for (const ProjectionSpec& stored : {q, k, v, o, down}) add(stored, Output::store, rows);
      add(up, vision->tanh_gelu ? Output::gelu_tanh : Output::gelu, rows);
    }
    if (vision->projector.width > 0) add(vision->projector.up, Output::gelu, rows);
    add(vision->projector.down, Output::logits, rows);
  }
  const Output onto_residual = plan.tp == 1 ? Output::add : Output::store;
  for (const auto& [mixer, feed_forward] : spec.layers) {
    const auto& [width, gate, up, down, experts] = feed_forward;
    const bool fused = gate.format == up.format && gate.column_order == up.column_order;
    const std::vector<MixerMatrix> matrices = matrices_of(mixer, spec.hidden);
    for (const MixerMatrix& matrix : matrices) {
      add(*matrix.projection, &matrix == &matrices.back() ? onto_residual : Output::store, plan.step_tokens);
    }
    if (experts) add(experts->router, Output::logits, plan.step_tokens);
    if (width == 0) continue;
    if (experts) add(experts->shared_gate, Output::logits, plan.step_tokens);
    add(gate, fused ? Output::swiglu : Output::store, plan.step_tokens);
    add(up, fused ? Output::swiglu : Output::swiglu_onto, plan.step_tokens);
    add(down, experts ? Output::logits : onto_residual, plan.step_tokens);
  }
  add(spec.tied ? ProjectionSpec{spec.embedding, false, ""} : spec.head, Output::logits, plan.limits.sequences);
  if (!spec.mtp) return uses;
  for (const Output output : {Output::logits, Output::add}) add(spec.mtp->input, output, plan.step_tokens);
  if (spec.mtp->head) add(*spec.mtp->head, Output::logits, plan.limits.sequences);
  return uses;
}

// Every kernel ends in the same epilogue, so each family of kernels and each output need appear only once.
void add_products(std::vector<Case>& cases, const FormatUse& use, BackendKind kind) {
  const bool card = kind == BackendKind::cuda;
  // A card's kernels take 8, 16, 32, and 64 or more tokens. The CPU's take a few, or many.
  std::vector<int> token_counts = card ? std::vector{5, 13, 29, 133} : std::vector{3, 29};
  for (int& tokens : token_counts) tokens = std::min(tokens, use.tokens);
  token_counts.erase(std::unique(token_counts.begin(), token_counts.end()), token_counts.end());
  // More than one tile of rows, and on a card enough columns for blocks to split them.
  const MatrixShape shape{38, card ? 1024 : 256, use.format};
  const std::vector<Output> outputs(use.outputs.begin(), use.outputs.end());
  for (size_t index = 0; index < std::max(token_counts.size(), outputs.size()); ++index) {
    const Output output = outputs[index % outputs.size()];
    const MatrixCase matrix{shape, use.bias, output == Output::swiglu ? Parts::interleaved : Parts::whole};
    cases.push_back(case_of(LinearCase{token_counts[index % token_counts.size()], matrix, output}));
  }
}

// A few narrow experts stand for all. A card adds the terms of a few tokens in one way, and of more in another.
void add_experts(std::vector<Case>& cases, const ModelSpec& spec, const Plan& plan) {
  std::set<std::string> seen;
  for (const LayerSpec& layer : spec.layers) {
    const std::optional<ExpertsSpec>& experts = layer.feed_forward.experts;
    if (!experts) continue;
    const int width = static_cast<int>(column_unit(experts->down));
    for (const int tokens : {2, 13}) {
      ExpertsCase mixture{tokens, 3, 2, 128, width, experts->gate_up, experts->down};
      mixture.normalize = experts->normalize;
      mixture.shared = layer.feed_forward.width > 0;
      mixture.as_term = plan.tp > 1;
      if (seen.insert(name_of(mixture)).second) cases.push_back(case_of(mixture));
    }
  }
}

// One KV head stands for all, with the queries that share it on a rank.
void add_attention(std::vector<Case>& cases, const ModelSpec& spec, const Plan& plan) {
  constexpr int kSplitHistory = 520;  // long enough for blocks or threads to split the keys
  std::set<std::tuple<int, int, bool, bool, bool>> seen;
  for (const LayerSpec& layer : spec.layers) {
    if (!std::holds_alternative<AttentionSpec>(layer.mixer)) continue;
    const AttentionSpec& mixer = std::get<AttentionSpec>(layer.mixer);
    const int group = mixer.heads / plan.tp / kv_heads_of(mixer.kv_heads, {0, plan.tp}).count;
    if (!seen.emplace(group, mixer.head_dim, mixer.qk_norm, mixer.window > 0, mixer.gate.has_value()).second) continue;
    const auto add = [&](const char* name, std::vector<Turn> turns, int window, bool drafts = false) {
      AttentionCase attention{
          concat(name, "_", group, "q_d", mixer.head_dim), group, 1, mixer.head_dim, std::move(turns), window};
      attention.frequencies = spec.rope.frequencies.size();
      attention.qk_norm = mixer.qk_norm;
      attention.rope_scale = spec.rope.scale == 1 ? 1 : 1.25f;
      attention.bits = plan.kv_bits;
      attention.drafts = drafts;
      attention.gated = mixer.gate.has_value();
      attention.multimodal = spec.rope.sections.any();
      cases.push_back(case_of(attention));
      if (plan.kv_bits == 16) return;
      // Only keys that every back end quantises alike allow a close comparison.
      attention.name += concat("_kv", plan.kv_bits);
      attention.unturned = true;
      attention.qk_norm = false;
      attention.rope_scale = 1;
      cases.push_back(case_of(attention));
    };
    add("decode", {{std::min(kSplitHistory, plan.session_len - 1), 1}, {kPadding, 1}, {2, 1}}, 0);
    if (plan.drafts.most > 0) add("drafts", {{61, 1 + plan.drafts.most}, {kPadding, 1}, {2, 2}}, 0, true);
    add("prefill", {{55, 18}}, 0);
    if (mixer.window > 0) add("window", {{30, 1}, {0, 25}}, 17);
  }
}

// A tile of two tokens, and one head of attention, stand for all.
void add_vision(std::vector<Case>& cases, const VisionSpec& spec) {
  const PatchGrid grid{spec.merge, 2 * spec.merge, spec.merge, spec.by_columns, spec.class_token};
  const int last_rows = grid.tile_rows() - 2;
  cases.push_back(case_of(PatchesCase{grid, last_rows, 5, spec.patch, 3, spec.hidden}));
  cases.push_back(case_of(AddAndNormCase{5, spec.hidden, !spec.rms_norm, spec.layer_scale}));
  cases.push_back(case_of(
      AddAndNormCase{2, spec.projector.norm_merged ? spec.merged_width() : spec.hidden, true, spec.layer_scale}));
  if (const bool turns = !spec.rope_frequencies.empty(); turns || spec.qk_norm) {
    cases.push_back(case_of(PatchRopeCase{grid, last_rows, 3, spec.heads, spec.head_dim(), spec.qk_norm, turns}));
  }
  cases.push_back(case_of(PatchAttentionCase{2, 19, 133, 1, spec.head_dim()}));
}

// One key head stands for all, with at most two of the value heads that share it.
void add_delta_net(std::vector<Case>& cases, const ModelSpec& spec, const Plan& plan) {
  std::set<std::tuple<int, int, int>> seen;
  for (const LayerSpec& layer : spec.layers) {
    const auto* mixer = std::get_if<DeltaNetSpec>(&layer.mixer);
    if (!mixer) continue;
    const DeltaNetShape whole = shape_on_a_rank(*mixer, plan.tp);
    const DeltaNetShape shape{1, std::min(whole.group(), 2), whole.key_dim, whole.value_dim};
    if (!seen.emplace(shape.value_heads, shape.key_dim, shape.value_dim).second) continue;
    const std::string name = concat(shape.value_heads, "v_", shape.key_dim, "x", shape.value_dim);
    cases.push_back(case_of(DeltaNetCase{name, shape, {{kPadding, 1, 66}, {0, 1, 2}, {0, 1, 1}}}));
    if (const int most = plan.drafts.most; most > 0) {
      DeltaNetCase drafts{name + "_drafts", shape, {{1}, {1 + most}, {1 + most}, {1}}};
      drafts.shape.drafts = most;
      drafts.right = {most, most / 2};
      cases.push_back(case_of(drafts));
    }
  }
}

}  // namespace

std::vector<Case> start_up_cases(const ModelSpec& model, const Plan& plan, BackendKind kind) {
  ModelSpec spec = model;
  if (spec.mtp) spec.layers.push_back(spec.mtp->layer);
  const std::vector<FormatUse> uses = format_uses(spec, plan);
  std::vector<Case> cases = {case_of(StepCase{5, {3, 65}}), case_of(MatrixCase{{38, 256, spec.embedding}}),
                             case_of(NormCase{5, spec.hidden}), case_of(NormCase{2, spec.hidden, 3})};
  if (std::any_of(uses.begin(), uses.end(), [](const FormatUse& use) { return use.reordered; })) {
    cases.push_back(case_of(GatherCase{3, 72, 128}));
  }
  if (plan.state_blocks > 0 && plan.prefix_caching) cases.push_back(case_of(CopyCase{4, 2056}));
  for (const FormatUse& use : uses) add_products(cases, use, kind);
  if (plan.tp > 1) {
    cases.push_back(case_of(ScaleCase{3, 257, false, true}));  // what the ranks have summed
    cases.push_back(case_of(ScaleCase{3, 257, true, false}));  // their logits
  }
  if (spec.vision) add_vision(cases, *spec.vision);
  add_experts(cases, spec, plan);
  add_attention(cases, spec, plan);
  add_delta_net(cases, spec, plan);
  if (spec.mtp) cases.push_back(case_of(ScaleCase{3, 256, false, false}));  // the head's states
  cases.push_back(case_of(AcceptCase{9, plan.drafts.most}));
  if (plan.drafts.most > 0) {
    cases.push_back(case_of(StepCase{5, {}, plan.drafts.most}));
    cases.push_back(case_of(SampleCase{Focus::drafts, 300, 300, 6}));
  }
  cases.push_back(case_of(SampleCase{Focus::everything, 1025, 1025, 14}));
  return cases;
}

}  // namespace turbo
