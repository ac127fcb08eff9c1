#include "turbo/bindings/bindings.h"
#include "turbo/models/spec.h"

namespace turbo {
namespace {

using namespace py::literals;

// Sizes come from a checkpoint's files, so one that does not fit is the model's fault.
template <class T>
void read(const py::kwargs& fields, const char* name, T& field) {
  assign<ModelError>(field, name, fields[name]);
}

MatrixFormat make_format(const std::string& dtype, py::handle bits, py::handle group, bool zeros, bool fp8) {
  MatrixFormat format;
  format.dtype = dtype_named(dtype);
  assign<ModelError>(format.bits, "bits", bits);
  assign<ModelError>(format.group, "group", group);
  format.zeros = zeros;
  format.fp8 = fp8;
  return format;
}

AttentionSpec make_attention(const py::kwargs& fields) {
  AttentionSpec spec;
  read(fields, "heads", spec.heads);
  read(fields, "kv_heads", spec.kv_heads);
  read(fields, "head_dim", spec.head_dim);
  read(fields, "qk_norm", spec.qk_norm);
  read(fields, "window", spec.window);
  read(fields, "q", spec.q);
  read(fields, "k", spec.k);
  read(fields, "v", spec.v);
  read(fields, "o", spec.o);
  if (fields.contains("gate")) read(fields, "gate", spec.gate);
  return spec;
}

DeltaNetSpec make_delta_net(const py::kwargs& fields) {
  DeltaNetSpec spec;
  read(fields, "key_heads", spec.shape.key_heads);
  read(fields, "value_heads", spec.shape.value_heads);
  read(fields, "key_dim", spec.shape.key_dim);
  read(fields, "value_dim", spec.shape.value_dim);
  read(fields, "q", spec.q);
  read(fields, "k", spec.k);
  read(fields, "v", spec.v);
  read(fields, "gate", spec.gate);
  read(fields, "beta", spec.beta);
  read(fields, "decay", spec.decay);
  read(fields, "o", spec.o);
  return spec;
}

FeedForwardSpec make_feed_forward(const py::kwargs& fields) {
  FeedForwardSpec spec;
  read(fields, "width", spec.width);
  read(fields, "gate", spec.gate);
  read(fields, "up", spec.up);
  read(fields, "down", spec.down);
  return spec;
}

FeedForwardSpec make_experts(const std::optional<FeedForwardSpec>& shared, const py::kwargs& fields) {
  FeedForwardSpec spec = shared.value_or(FeedForwardSpec{});
  ExpertsSpec& experts = spec.experts.emplace();
  read(fields, "count", experts.count);
  read(fields, "chosen", experts.chosen);
  read(fields, "width", experts.width);
  read(fields, "normalize", experts.normalize);
  read(fields, "router", experts.router);
  read(fields, "gate_up", experts.gate_up);
  read(fields, "down", experts.down);
  read(fields, "shared_gate", experts.shared_gate);
  return spec;
}

VisionLayerSpec make_vision_layer(const py::kwargs& fields) {
  VisionLayerSpec spec;
  read(fields, "q", spec.q);
  read(fields, "k", spec.k);
  read(fields, "v", spec.v);
  read(fields, "o", spec.o);
  read(fields, "up", spec.up);
  read(fields, "down", spec.down);
  return spec;
}

ProjectorSpec make_projector(const py::kwargs& fields) {
  ProjectorSpec spec;
  read(fields, "norm_merged", spec.norm_merged);
  read(fields, "norm_epsilon", spec.norm_epsilon);
  read(fields, "width", spec.width);
  if (spec.width != 0) read(fields, "up", spec.up);
  read(fields, "down", spec.down);
  return spec;
}

VisionSpec make_vision(const py::kwargs& fields) {
  VisionSpec spec;
  read(fields, "patch", spec.patch);
  read(fields, "tile", spec.tile);
  read(fields, "merge", spec.merge);
  read(fields, "by_columns", spec.by_columns);
  read(fields, "mean", spec.mean);
  read(fields, "deviation", spec.deviation);
  read(fields, "patch_embedding", spec.patch_embedding);
  read(fields, "position_side", spec.position_side);
  read(fields, "class_token", spec.class_token);
  read(fields, "hidden", spec.hidden);
  read(fields, "heads", spec.heads);
  read(fields, "width", spec.width);
  read(fields, "rms_norm", spec.rms_norm);
  read(fields, "norm_epsilon", spec.norm_epsilon);
  read(fields, "qk_norm", spec.qk_norm);
  read(fields, "layer_scale", spec.layer_scale);
  read(fields, "tanh_gelu", spec.tanh_gelu);
  read(fields, "rope_frequencies", spec.rope_frequencies);
  read(fields, "layers", spec.layers);
  read(fields, "projector", spec.projector);
  return spec;
}

MtpSpec make_mtp(const ProjectionSpec& input, const LayerSpec& layer, const std::optional<ProjectionSpec>& head) {
  return {input, layer, head};
}

ModelSpec make_model(const py::kwargs& fields) {
  ModelSpec spec;
  read(fields, "vocabulary", spec.vocabulary);
  read(fields, "token_limit", spec.token_limit);
  read(fields, "hidden", spec.hidden);
  read(fields, "context", spec.context);
  read(fields, "norm_epsilon", spec.norm_epsilon);
  read(fields, "rope_frequencies", spec.rope.frequencies);
  read(fields, "rope_scale", spec.rope.scale);
  read(fields, "embedding", spec.embedding);
  read(fields, "tied", spec.tied);
  read(fields, "head", spec.head);
  read(fields, "layers", spec.layers);
  if (fields.contains("mtp")) read(fields, "mtp", spec.mtp);
  if (fields.contains("vision")) read(fields, "vision", spec.vision);
  if (fields.contains("rope_sections")) {
    std::pair<int, int> sections;
    read(fields, "rope_sections", sections);
    spec.rope.sections = {sections.first, sections.second};
  }
  return spec;
}

}  // namespace

void bind_specs(py::module_& module) {
  py::class_<MatrixFormat>(module, "MatrixFormat")
      .def(py::init(&make_format), "dtype"_a, "bits"_a = 0, "group"_a = 0, "zeros"_a = false, "fp8"_a = false);
  py::class_<ProjectionSpec>(module, "ProjectionSpec")
      .def(py::init<MatrixFormat, bool, std::string>(), "format"_a, "bias"_a = false, "column_order"_a = "");
  py::class_<AttentionSpec>(module, "AttentionSpec").def(py::init(&make_attention));
  py::class_<DeltaNetSpec>(module, "DeltaNetSpec").def(py::init(&make_delta_net));
  py::class_<FeedForwardSpec>(module, "FeedForwardSpec")
      .def(py::init(&make_feed_forward))
      .def_static("of_experts", &make_experts, "shared"_a);
  py::class_<LayerSpec>(module, "LayerSpec").def(py::init<MixerSpec, FeedForwardSpec>(), "mixer"_a, "feed_forward"_a);
  py::class_<MtpSpec>(module, "MtpSpec").def(py::init(&make_mtp), "input"_a, "layer"_a, "head"_a);
  py::class_<VisionLayerSpec>(module, "VisionLayerSpec").def(py::init(&make_vision_layer));
  py::class_<ProjectorSpec>(module, "ProjectorSpec").def(py::init(&make_projector));
  py::class_<VisionSpec>(module, "VisionSpec").def(py::init(&make_vision));
  py::class_<ModelSpec>(module, "ModelSpec").def(py::init(&make_model));
}

}  // namespace turbo
