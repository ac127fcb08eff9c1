#include <pybind11/native_enum.h>
#include <pybind11/stl/filesystem.h>

#include "turbo/backends/factory.h"
#include "turbo/bindings/bindings.h"
#include "turbo/engine/home_process.h"
#include "turbo/ops/bandwidth.h"

namespace turbo {
namespace {

using namespace py::literals;

// Holds an open back end until an Engine takes it over.
class OpenBackend {
 public:
  OpenBackend(BackendKind kind, py::handle threads, py::handle ordinal, const std::filesystem::path& library_folder,
              const std::filesystem::path& tuning_folder) {
    BackendOptions options;
    options.kind = kind;
    options.checks = checks_from_environment();
    assign<Error>(options.threads, "threads", threads);
    assign<Error>(options.ordinal, "ordinal", ordinal);
    options.library_folder = library_folder;
    options.tuning_folder = tuning_folder;
    const WithoutGil released;
    backend_ = open_backend(options);
    name_ = backend_->name();
  }

  ~OpenBackend() {
    if (home_.forked()) static_cast<void>(backend_.release());
  }

  const std::string& name() const { return name_; }
  int64_t free_bytes() { return bound()->free_bytes(); }
  std::unique_ptr<Backend> take() { return std::move(bound()); }

  double measure_bandwidth() {
    // Borrowed, so that no other thread can use it meanwhile.
    const auto give_back = [this](Backend* backend) { backend_.reset(backend); };
    const std::unique_ptr<Backend, decltype(give_back)> borrowed(take().release(), give_back);
    const WithoutGil released;
    return read_bandwidth(*borrowed);
  }

 private:
  std::unique_ptr<Backend>& bound() {
    home_.refuse_fork();
    require(backend_ != nullptr, "the back end ", name_, " is in use elsewhere");
    backend_->device().bind_thread();
    return backend_;
  }

  HomeProcess home_;
  std::unique_ptr<Backend> backend_;
  std::string name_;
};

}  // namespace

std::unique_ptr<Backend> take_backend(py::handle backend) { return backend.cast<OpenBackend&>().take(); }

void bind_backends(py::module_& module) {
  py::native_enum<BackendKind>(module, "BackendKind", "enum.Enum")
      .value("reference", BackendKind::reference)
      .value("cpu", BackendKind::cpu)
      .value("cuda", BackendKind::cuda)
      .finalize();

  py::class_<Card>(module, "Card")
      .def_readonly("ordinal", &Card::ordinal)
      .def_readonly("name", &Card::name)
      .def_readonly("bus_id", &Card::bus_id)
      .def_readonly("architecture", &Card::architecture)
      .def_readonly("total_bytes", &Card::total_bytes)
      .def_readonly("drives_display", &Card::drives_display);
  py::class_<CardSearch>(module, "CardSearch")
      .def_readonly("cards", &CardSearch::cards)
      .def_readonly("problem", &CardSearch::problem)
      .def_readonly("unusable", &CardSearch::unusable);
  module.def("find_cards", &find_cards, py::call_guard<WithoutGil>());
  module.def("default_threads", &default_cpu_threads);

  py::class_<OpenBackend>(module, "Backend")
      .def(py::init<BackendKind, py::handle, py::handle, std::filesystem::path, std::filesystem::path>(), "kind"_a,
           py::kw_only(), "threads"_a = 1, "ordinal"_a = 0, "library_folder"_a = "", "tuning_folder"_a = "")
      .def_property_readonly("name", &OpenBackend::name)
      .def("free_bytes", &OpenBackend::free_bytes)
      .def("read_bandwidth", &OpenBackend::measure_bandwidth);
}

}  // namespace turbo
