#include "turbo/engine/plan.h"

#include "turbo/bindings/bindings.h"

namespace turbo {
namespace {

using namespace py::literals;

DeviceDescription describe_device(BackendKind kind, const std::string& name, py::handle free_bytes, bool drives_display,
                                  int cards) {
  DeviceDescription device{kind, name, 0, drives_display, cards};
  assign<Error>(device.free_bytes, "the device's free bytes", free_bytes);
  return device;
}

}  // namespace

void bind_plan(py::module_& module) {
  py::class_<Settings> settings(module, "Settings");
  settings.def(py::init());
  def_field<Error>(settings, "session_len", &Settings::session_len);
  def_field<Error>(settings, "max_batch_size", &Settings::max_batch_size);
  def_field<Error>(settings, "max_prefill_token_num", &Settings::max_prefill_token_num);
  def_field<Error>(settings, "cache_max_entry_count", &Settings::cache_max_entry_count);
  def_field<Error>(settings, "cache_tokens", &Settings::cache_tokens);
  def_field<Error>(settings, "gpu_memory", &Settings::gpu_memory);
  def_field<Error>(settings, "kv_bits", &Settings::kv_bits);
  def_field<Error>(settings, "tp", &Settings::tp);
  def_field<Error>(settings, "threads", &Settings::threads);
  def_field<Error>(settings, "prefix_caching", &Settings::prefix_caching);
  def_field<Error>(settings, "graphs", &Settings::graphs);
  def_field<Error>(settings, "overlap", &Settings::overlap);
  def_field<Error>(settings, "step_timeout", &Settings::step_timeout);

  py::class_<DeviceDescription>(module, "DeviceDescription")
      .def(py::init(&describe_device), "kind"_a, "name"_a, "free_bytes"_a, "drives_display"_a = false, "cards"_a = 1);

  py::class_<Plan>(module, "Plan")
      .def_readonly("fits", &Plan::fits)
      .def_readonly("refusal", &Plan::refusal)
      .def_readonly("notes", &Plan::notes)
      .def_readonly("device_bytes", &Plan::device_bytes)
      .def_readonly("weights_bytes", &Plan::weights_bytes)
      .def_readonly("workspace_bytes", &Plan::workspace_bytes)
      .def_readonly("cache_bytes", &Plan::cache_bytes)
      .def_readonly("kv_bytes_per_token", &Plan::kv_bytes_per_token)
      .def_readonly("state_bytes_per_sequence", &Plan::state_bytes_per_sequence)
      .def_readonly("state_blocks", &Plan::state_blocks)
      .def_readonly("prefix_caching", &Plan::prefix_caching)
      .def_readonly("session_len", &Plan::session_len)
      .def_readonly("max_batch_size", &Plan::max_batch_size)
      .def_readonly("prefill_chunk", &Plan::prefill_chunk)
      .def_readonly("pages", &Plan::pages);
  module.def("make_plan", &make_plan, "spec"_a, "settings"_a, "device"_a);
}

}  // namespace turbo
