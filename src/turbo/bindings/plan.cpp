#include "turbo/engine/plan/plan.h"

#include <pybind11/native_enum.h>

#include "turbo/bindings/bindings.h"
#include "turbo/engine/plan/layouts.h"

namespace turbo {
namespace {

using namespace py::literals;

DeviceDescription describe_device(BackendKind kind, const std::string& name, py::handle free_bytes,
                                  py::handle host_bytes, const std::vector<CardRoom>& cards, bool cards_chosen) {
  DeviceDescription device{kind, name, 0, 0, cards, cards_chosen};
  assign<Error>(device.free_bytes, "the device's free bytes", free_bytes);
  assign<Error>(device.host_bytes, "the host's available bytes", host_bytes);
  return device;
}

Plan plan_with(const ModelSpec& spec, const Settings& settings, const DeviceDescription& device,
               const std::vector<std::pair<std::string, ModelSpec>>& smaller) {
  std::vector<SmallerModel> models;
  for (const auto& [flags, model] : smaller) models.push_back({flags, model});
  return make_plan(spec, settings, device, models);
}

std::vector<std::pair<std::string, Plan>> widest_plans(const ModelSpec& spec, const Settings& settings,
                                                       const DeviceDescription& device) {
  std::vector<std::pair<std::string, Plan>> plans;
  for (const Layout& layout : widest_layouts(spec, settings, device)) plans.emplace_back(layout.flags, layout.plan);
  return plans;
}

}  // namespace

void bind_plan(py::module_& module) {
  py::native_enum<DraftSource>(module, "DraftSource", "enum.Enum")
      .value("none", DraftSource::none)
      .value("ngram", DraftSource::ngram)
      .value("mtp", DraftSource::mtp)
      .finalize();
  py::class_<Settings> settings(module, "Settings");
  settings.def(py::init());
  def_field<Error>(settings, "session_len", &Settings::session_len);
  def_field<Error>(settings, "max_batch_size", &Settings::max_batch_size);
  def_field<Error>(settings, "max_prefill_token_num", &Settings::max_prefill_token_num);
  def_field<Error>(settings, "cache_max_entry_count", &Settings::cache_max_entry_count);
  def_field<Error>(settings, "cache_tokens", &Settings::cache_tokens);
  def_field<Error>(settings, "rank_memory", &Settings::rank_memory);
  def_field<Error>(settings, "max_image_tokens", &Settings::max_image_tokens);
  def_field<Error>(settings, "model_image_tokens", &Settings::model_image_tokens);
  def_field<Error>(settings, "optional_encoder", &Settings::optional_encoder);
  def_field<Error>(settings, "speculative", &Settings::speculative);
  def_field<Error>(settings, "speculative_num_draft_tokens", &Settings::speculative_num_draft_tokens);
  def_field<Error>(settings, "kv_bits", &Settings::kv_bits);
  def_field<Error>(settings, "tp", &Settings::tp);
  def_field<Error>(settings, "pp", &Settings::pp);
  def_field<Error>(settings, "threads", &Settings::threads);
  def_field<Error>(settings, "prefix_caching", &Settings::prefix_caching);
  def_field<Error>(settings, "graphs", &Settings::graphs);
  def_field<Error>(settings, "overlap", &Settings::overlap);
  def_field<Error>(settings, "step_timeout", &Settings::step_timeout);

  py::class_<CardRoom>(module, "CardRoom")
      .def(py::init<int64_t, bool, int64_t>(), "free_bytes"_a, "drives_display"_a, "nccl_bytes"_a);
  py::class_<DeviceDescription>(module, "DeviceDescription")
      .def(py::init(&describe_device), "kind"_a, "name"_a, "free_bytes"_a = 0, "host_bytes"_a = 0,
           "cards"_a = py::tuple(), "cards_chosen"_a = false)
      .def_readonly("kind", &DeviceDescription::kind);

  py::class_<MemoryUse>(module, "MemoryUse")
      .def_readonly("device_bytes", &MemoryUse::device_bytes)
      .def_readonly("weights_bytes", &MemoryUse::weights_bytes)
      .def_readonly("workspace_bytes", &MemoryUse::workspace_bytes)
      .def_readonly("cache_bytes", &MemoryUse::cache_bytes)
      .def_readonly("encoder_weights_bytes", &MemoryUse::encoder_weights_bytes)
      .def_readonly("encoder_workspace_bytes", &MemoryUse::encoder_workspace_bytes)
      .def_readonly("mtp_weights_bytes", &MemoryUse::mtp_weights_bytes)
      .def_readonly("margin_bytes", &MemoryUse::margin_bytes)
      .def_readonly("driver_bytes", &MemoryUse::driver_bytes)
      .def_readonly("staging_bytes", &MemoryUse::staging_bytes)
      .def_readonly("host_embedding_bytes", &MemoryUse::host_embedding_bytes)
      .def_readonly("kv_bytes_per_token", &MemoryUse::kv_bytes_per_token)
      .def_readonly("state_bytes_per_sequence", &MemoryUse::state_bytes_per_sequence);
  py::class_<StagePlan, MemoryUse>(module, "StagePlan")
      .def_property_readonly("first_layer", [](const StagePlan& stage) { return stage.layers.first; })
      .def_property_readonly("layers", [](const StagePlan& stage) { return stage.layers.count; })
      .def_readonly("tightest_rank", &StagePlan::tightest_rank);
  py::class_<Plan, MemoryUse>(module, "Plan")
      .def_readonly("fits", &Plan::fits)
      .def_readonly("refusal", &Plan::refusal)
      .def_readonly("suggestions", &Plan::suggestions)
      .def_readonly("notes", &Plan::notes)
      .def_readonly("stages", &Plan::stages)
      .def_property_readonly("most_drafts", [](const Plan& plan) { return plan.drafts.most; })
      .def_readonly("loading_bytes", &Plan::loading_bytes)
      .def_readonly("kv_bits", &Plan::kv_bits)
      .def_readonly("tp", &Plan::tp)
      .def_property_readonly("cache_tokens", &Plan::cache_tokens)
      .def_readonly("state_blocks", &Plan::state_blocks)
      .def_readonly("prefix_caching", &Plan::prefix_caching)
      .def_readonly("session_len", &Plan::session_len)
      .def_readonly("max_batch_size", &Plan::max_batch_size)
      .def_readonly("prefill_chunk", &Plan::prefill_chunk)
      .def_readonly("pages", &Plan::pages)
      .def_property_readonly("max_tile_tokens",
                             [](const Plan& plan) { return plan.images ? plan.images->tile_tokens : 0; })
      .def("requests_at_once", &Plan::requests_at_once, "tokens"_a);
  module.def("make_plan", &plan_with, "spec"_a, "settings"_a, "device"_a, "smaller"_a = py::tuple());
  module.def("widest_layouts", &widest_plans, "spec"_a, "settings"_a, "device"_a);
}

}  // namespace turbo
