// The calls that serve requests keep the GIL: they are brief, and the forward loop never wants it.
#include "turbo/engine/engine.h"

#include "turbo/backends/factory.h"
#include "turbo/bindings/bindings.h"
#include "turbo/engine/run/draft_probe.h"
#include "turbo/engine/run/pipeline.h"

namespace turbo {
namespace {

using namespace py::literals;

class WithGil {
 public:
  WithGil() : state_(or_sleep_at_exit(PyGILState_Ensure)) {}
  ~WithGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

// Calls a Python function, from a thread that has released the GIL. What it raises passes through the loader.
class CallbackSource : public WeightSource {
 public:
  explicit CallbackSource(py::handle function) : function_(function) {}

  HostTensor read(const std::string& name) override {
    const WithGil gil;
    const py::str argument(name);
    const auto value = py::reinterpret_steal<py::object>(
        or_sleep_at_exit([&] { return PyObject_CallOneArg(function_.ptr(), argument.ptr()); }));
    if (!value) throw py::error_already_set();
    py::array array = py::array::ensure(value, py::array::c_style | py::detail::npy_api::NPY_ARRAY_ALIGNED_);
    if (!array) fail<ModelError>(name, ": expected an array, found ", describe(value));
    const Tensor tensor = as_tensor(array, name);
    return {tensor, std::shared_ptr<void>(array.release().ptr(), drop)};
  }

 private:
  static void drop(PyObject* array) {
    const WithGil gil;
    or_sleep_at_exit([array] { Py_DECREF(array); });
  }

  py::handle function_;
};

std::unique_ptr<Engine> load_engine(const ModelSpec& spec, const Plan& plan, py::handle open_backend,
                                    const py::function& read) {
  const Checks checks = checks_from_environment();
  std::vector<Devices> stages = take_devices(open_backend);
  CallbackSource source(read);
  const WithoutGil released;
  return std::make_unique<Engine>(load_pipeline(std::move(stages), spec, plan, source), plan,
                                  Vocabulary{spec.vocabulary, spec.token_limit}, checks, free_host_bytes);
}

std::pair<std::vector<int32_t>, std::vector<float>> probe(const ModelSpec& spec, const Plan& plan,
                                                          py::handle open_backend, const py::function& read,
                                                          const std::vector<int32_t>& prompt) {
  const std::vector<Devices> stages = take_devices(open_backend);
  CallbackSource source(read);
  const WithoutGil released;
  DraftProbe found = probe_drafts(*stages.front().backends.front(), spec, plan, source, prompt);
  return {std::move(found.tokens), std::move(found.logits)};
}

// Element by element, so that the message shows the one at fault.
void def_token_ids(py::class_<Request>& request, const char* name, std::vector<int64_t> Request::* field) {
  request.def_property(
      name, [field](const Request& self) { return self.*field; },
      [name, field](Request& self, py::handle values) {
        if (!py::isinstance<py::iterable>(values)) {
          fail<RequestError>(name, ": expected token ids, found ", describe(values));
        }
        std::vector<int64_t> ids;
        for (const py::handle value : values) assign<RequestError>(ids.emplace_back(), name, value);
        self.*field = std::move(ids);
      });
}

Tile make_tile(py::handle pixels, py::handle position, py::handle digest, py::handle image) {
  const bool bytes = py::isinstance<py::array_t<uint8_t, py::array::c_style>>(pixels);
  const auto array = bytes ? py::reinterpret_borrow<py::array>(pixels) : py::array();
  if (array.ndim() != 3 || array.shape(2) != kColours || std::max(array.shape(0), array.shape(1)) > INT32_MAX) {
    fail<RequestError>("pixels: expected a contiguous array of uint8, [height, width, 3], found ", describe(pixels));
  }
  const auto copied = std::make_shared<Pixels>();
  TileKey& key = copied->key;
  const std::string hash = py::isinstance<py::bytes>(digest) ? digest.cast<std::string>() : "";
  require<RequestError>(hash.size() == key.digest.size(), "digest: expected ", key.digest.size(), " bytes, found ",
                        describe(digest));
  std::copy(hash.begin(), hash.end(), key.digest.begin());
  key.height = static_cast<int>(array.shape(0));
  key.width = static_cast<int>(array.shape(1));

  Tile tile{copied};
  assign<RequestError>(tile.position, "position", position);
  assign<RequestError>(tile.image, "image", image);
  const auto* first = static_cast<const uint8_t*>(array.data());
  const auto* last = first + array.size();
  const WithoutGil released;
  copied->values.assign(first, last);
  return tile;
}

void bind_request(py::module_& module) {
  py::class_<Tile>(module, "Tile").def(py::init(&make_tile), "pixels"_a, "position"_a, "digest"_a, "image"_a = 0);
  py::class_<Request> request(module, "Request");
  request.def(py::init());
  def_token_ids(request, "prompt", &Request::prompt);
  def_token_ids(request, "stop_ids", &Request::stop_ids);
  def_field<RequestError>(request, "max_new_tokens", &Request::max_new_tokens);
  def_field<RequestError>(request, "min_new_tokens", &Request::min_new_tokens);
  def_field<RequestError>(request, "temperature", &Request::temperature);
  def_field<RequestError>(request, "top_k", &Request::top_k);
  def_field<RequestError>(request, "top_p", &Request::top_p);
  def_field<RequestError>(request, "min_p", &Request::min_p);
  def_field<RequestError>(request, "repetition_penalty", &Request::repetition_penalty);
  def_field<RequestError>(request, "presence_penalty", &Request::presence_penalty);
  def_field<RequestError>(request, "frequency_penalty", &Request::frequency_penalty);
  def_field<RequestError>(request, "seed", &Request::seed);
  def_field<RequestError>(request, "logit_bias", &Request::logit_bias);
  def_field<RequestError>(request, "logprobs", &Request::logprobs);
  def_field<RequestError>(request, "logits", &Request::logits);
  def_field<RequestError>(request, "snapshot_points", &Request::snapshot_points);
  def_field<RequestError>(request, "tiles", &Request::tiles);
}

py::list logprobs_of(const Update& update) {
  py::list tables;
  for (const std::vector<TokenLogprob>& entries : update.logprobs) {
    py::dict table;
    for (const TokenLogprob& entry : entries) table[py::int_(entry.token)] = entry.logprob;
    tables.append(table);
  }
  return tables;
}

std::optional<const char*> finish_reason_of(const Update& update) {
  if (!update.finish_reason) return std::nullopt;
  switch (*update.finish_reason) {
    case FinishReason::stop: return "stop";
    case FinishReason::length: return "length";
    case FinishReason::abort: return "abort";
    case FinishReason::error: break;
  }
  return "error";
}

// A view, which keeps its update alive.
py::object logits_of(py::handle update) {
  const Logits& logits = update.cast<const Update&>().logits;
  if (!logits.values) return py::none();
  return py::array_t<float>({logits.tokens, logits.vocabulary}, logits.values.get(), update);
}

void bind_updates(py::module_& module) {
  py::class_<Update>(module, "Update")
      .def_readonly("request", &Update::request)
      .def_readonly("tokens", &Update::tokens)
      .def_readonly("drafts", &Update::drafts)
      .def_property_readonly("logprobs", &logprobs_of)
      .def_readonly("cached_tokens", &Update::cached_tokens)
      .def_readonly("queued_seconds", &Update::queued_seconds)
      .def_property_readonly("finish_reason", &finish_reason_of)
      .def_property_readonly("error", [](const Update& update) { return as_text(update.error); })
      .def_readonly("fault", &Update::fault)
      .def_property_readonly("logits", &logits_of);
  py::class_<Outbox, std::shared_ptr<Outbox>>(module, "Outbox")
      .def(py::init())
      .def("fileno", &Outbox::descriptor)
      .def("take", &Outbox::take);
}

py::object fault_of(const Stats& stats) { return stats.fault ? py::object(as_text(*stats.fault)) : py::none(); }

void allow(Engine& engine, RequestId id, py::handle mask) {
  if (!py::isinstance<py::array_t<uint32_t, py::array::c_style>>(mask)) {
    fail<RequestError>("mask: expected a contiguous array of uint32, found ", describe(mask));
  }
  const auto words = py::reinterpret_borrow<py::array>(mask);
  const int64_t rows = words.ndim() == 2 ? words.shape(0) : 1;
  engine.allow(id, static_cast<const uint32_t*>(words.data()), words.size() / std::max<int64_t>(rows, 1), rows);
}

}  // namespace

void bind_engine(py::module_& module) {
  module.attr("MAX_LOGPROBS") = kMaxLogprobs;
  module.attr("MAX_TOKEN_BIASES") = kMaxTokenBiases;
  module.attr("MAX_DRAFTS") = kMaxDrafts;
  module.def("probe_drafts", &probe, "spec"_a, "plan"_a, "backend"_a, "read"_a, "prompt"_a);
  bind_request(module);
  bind_updates(module);
  py::class_<Stats>(module, "Stats")
      .def_readonly("running", &Stats::running)
      .def_readonly("waiting", &Stats::waiting)
      .def_readonly("pages_total", &Stats::pages_total)
      .def_readonly("pages_in_use", &Stats::pages_in_use)
      .def_readonly("pages_cached", &Stats::pages_cached)
      .def_readonly("preemptions", &Stats::preemptions)
      .def_readonly("drafted_tokens", &Stats::drafted_tokens)
      .def_readonly("accepted_tokens", &Stats::accepted_tokens)
      .def_readonly("encoded_tiles", &Stats::encoded_tiles)
      .def_property_readonly("fault", &fault_of);
  py::class_<Engine>(module, "Engine")
      .def(py::init(&load_engine), "spec"_a, "plan"_a, "backend"_a, "read"_a)
      .def("submit", &Engine::submit, "request"_a, "outbox"_a, "guide"_a = py::none())
      .def("allow", &allow, "request"_a, "mask"_a)
      .def("fail", &Engine::fail, "request"_a, "error"_a)
      .def("cancel", &Engine::cancel, "request"_a)
      .def("stats", &Engine::stats)
      .def("close", &Engine::close, py::call_guard<WithoutGil>());
}

}  // namespace turbo
