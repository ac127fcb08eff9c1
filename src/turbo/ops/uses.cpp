// Each op's name, and what it reads and writes.
#include <iterator>

#include "turbo/ops/validate.h"

namespace turbo {
namespace {

constexpr Access kRead = Access::read, kWrite = Access::write;

std::vector<Use> uses(const BeginStep& op) {
  return {{"sequences", op.batch.sequences, kWrite},   {"pages", op.batch.pages, kRead},
          {"token_ids", op.batch.token_ids, kWrite},   {"positions", op.batch.positions, kWrite},
          {"cache_rows", op.batch.cache_rows, kWrite}, {"slots", op.slots, kRead}};
}

std::vector<Use> uses(const CopyBlocks& op) { return {{"pool", op.pool, kWrite}, {"copies", op.copies, kRead}}; }

std::vector<Use> uses(const Embed& op) {
  return {{"table", *op.table->storage, kRead}, {"ids", op.ids, kRead}, {"out", op.out, kWrite}};
}

std::vector<Use> uses(const RmsNorm& op) {
  return {{"x", op.x, kRead}, {"rows", op.rows, kRead}, {"weight", op.weight, kRead}, {"out", op.out, kWrite}};
}

std::vector<Use> uses(const GatherColumns& op) {
  return {{"x", op.x, kRead}, {"columns", op.columns, kRead}, {"out", op.out, kWrite}};
}

std::vector<Use> uses(const Linear& op) {
  return {{"x", op.x, kRead}, {"matrix", *op.matrix->storage, kRead}, {"out", op.out, kWrite}};
}

std::vector<Use> uses(const MixExperts& op) {
  return {{"x", op.x, kRead},
          {"scores", op.scores, kRead},
          {"gate_up", *op.gate_up->storage, kRead},
          {"down", *op.down->storage, kRead},
          {"shared", op.shared, kRead},
          {"shared_score", op.shared_score, kRead},
          {"out", op.out, kWrite}};
}

std::vector<Use> uses(const Scale& op) { return {{"x", op.x, kRead}, {"out", op.out, kWrite}}; }

std::vector<Use> uses(const RopeAndCache& op) {
  return {{"qkv", op.qkv, kRead},
          {"q_norm", op.q_norm, kRead},
          {"k_norm", op.k_norm, kRead},
          {"frequencies", op.frequencies, kRead},
          {"positions", op.batch.positions, kRead},
          {"rope_shifts", op.batch.rope_shifts, kRead},
          {"cache_rows", op.batch.cache_rows, kRead},
          {"cache", op.cache.pages, kWrite},
          {"queries", op.queries, kWrite}};
}

std::vector<Use> uses(const Attention& op) {
  std::vector<Use> all = uses(static_cast<const RopeAndCache&>(op));
  all.insert(all.end(), {{"sequences", op.batch.sequences, kRead},
                         {"pages", op.batch.pages, kRead},
                         {"gate", op.gate, kRead},
                         {"out", op.out, kWrite}});
  return all;
}

std::vector<Use> uses(const DeltaNet& op) {
  return {{"inputs", op.inputs, kRead},
          {"convolution", op.convolution, kRead},
          {"log_rates", op.log_rates, kRead},
          {"step_biases", op.step_biases, kRead},
          {"norm", op.norm, kRead},
          {"sequences", op.batch.sequences, kRead},
          {"states", op.batch.states, kRead},
          {"pool", op.state.pool, kWrite},
          {"out", op.out, kWrite}};
}

std::vector<Use> uses(const Sample& op) {
  return {{"logits", op.logits, kWrite},     {"rows", op.rows, kRead},           {"biases", op.biases, kRead},
          {"masks", op.masks, kRead},        {"sequences", op.sequences, kRead}, {"slots", op.slots, kRead},
          {"counts", op.counts, kRead},      {"chosen", op.chosen, kWrite},      {"best", op.best, kWrite},
          {"token_ids", op.token_ids, kRead}};
}

std::vector<Use> uses(const Accept& op) {
  return {{"rows", op.rows, kRead},           {"chosen", op.chosen, kWrite},
          {"sequences", op.sequences, kRead}, {"token_ids", op.token_ids, kRead},
          {"slots", op.slots, kWrite},        {"counts", op.counts, kWrite},
          {"next_ids", op.next_ids, kWrite},  {"last_tokens", op.last_tokens, kWrite}};
}

std::vector<Use> uses(const CutPatches& op) {
  return {{"pixels", op.pixels, kRead},
          {"positions", op.positions, kRead},
          {"class_token", op.class_token, kRead},
          {"patches", op.patches, kWrite},
          {"residual", op.residual, kWrite}};
}

std::vector<Use> uses(const AddAndNorm& op) {
  return {{"residual", op.residual, kWrite},
          {"x", op.x, kWrite},
          {"gains", op.gains, kRead},
          {"weight", op.weight, kRead},
          {"bias", op.bias, kRead}};
}

std::vector<Use> uses(const PatchRope& op) {
  return {{"queries", op.queries, kWrite},
          {"keys", op.keys, kWrite},
          {"q_norm", op.q_norm, kRead},
          {"k_norm", op.k_norm, kRead},
          {"frequencies", op.frequencies, kRead}};
}

std::vector<Use> uses(const PatchAttention& op) {
  return {
      {"queries", op.queries, kRead}, {"keys", op.keys, kRead}, {"values", op.values, kRead}, {"out", op.out, kWrite}};
}

}  // namespace

const char* name_of(const Op& op) {
  constexpr const char* kNames[] = {"BeginStep",  "CopyBlocks", "Embed",        "RmsNorm",   "GatherColumns", "Linear",
                                    "MixExperts", "Scale",      "RopeAndCache", "Attention", "DeltaNet",      "Sample",
                                    "Accept",     "CutPatches", "AddAndNorm",   "PatchRope", "PatchAttention"};
  static_assert(std::size(kNames) == std::variant_size_v<Op>);
  return kNames[op.index()];
}

std::vector<Use> uses_of(const Op& op) {
  return std::visit([](const auto& arguments) { return uses(arguments); }, op);
}

}  // namespace turbo
