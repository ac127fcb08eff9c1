#include <pybind11/native_enum.h>
#include <pybind11/stl/filesystem.h>

#include <algorithm>
#include <set>

#include "turbo/backends/connect.h"
#include "turbo/backends/factory.h"
#include "turbo/bindings/bindings.h"
#include "turbo/engine/home_process.h"
#include "turbo/engine/run/team.h"
#include "turbo/ops/bandwidth.h"

namespace turbo {
namespace {

using namespace py::literals;

check::Subject subject_of(BackendOptions options) {
  std::string name = "the CPU";
  if (options.kind == BackendKind::cuda) {
    const Card card = find_cards().cards.at(options.ordinal);
    name = concat("card ", card.ordinal, " (", card.name, " at ", card.bus_id, ")");
  }
  if (options.checks == Checks::off) options.checks = Checks::on;
  return {name, options.kind, options.threads, [options] { return open_backend(options); }};
}

using Stages = std::vector<Devices>;

// The ordinals go stage by stage. Only the ranks within a stage are connected.
Stages open_stages(BackendOptions options, const ConnectOptions& all, int count) {
  const std::vector<int>& ordinals = all.ordinals;
  require(!ordinals.empty(), "ordinals: expected one for each rank, found none");
  require(count >= 1 && ordinals.size() % count == 0, "stages: ", ordinals.size(), " ranks cannot make ", count);
  const size_t tp = ordinals.size() / count;
  if (options.kind == BackendKind::cuda && tp > 1) prepare_to_connect(ordinals);
  Stages stages(count);
  std::set<int> checked;
  auto first = ordinals.begin();
  for (Devices& devices : stages) {
    ConnectOptions ranks = all;
    ranks.ordinals.assign(first, first + tp);
    first += tp;
    std::vector<Backend*> opened;
    for (const int ordinal : ranks.ordinals) {
      options.ordinal = ordinal;
      opened.push_back(devices.backends.emplace_back(open_backend(options)).get());
      devices.share_a_card |= std::count(ordinals.begin(), ordinals.end(), ordinal) > 1;
      if (options.kind != BackendKind::reference &&
          checked.insert(options.kind == BackendKind::cuda ? ordinal : 0).second) {
        devices.subjects.push_back(subject_of(options));
      }
    }
    if (tp > 1) devices.group = connect(opened, ranks);
  }
  return stages;
}

// Holds the ranks' back ends, open and connected, until an Engine takes them over.
class OpenBackend {
 public:
  OpenBackend(BackendKind kind, py::handle threads, py::handle ordinals, py::handle stages,
              const std::filesystem::path& library_folder, const std::filesystem::path& tuning_folder,
              const std::vector<std::filesystem::path>& nccl_paths) {
    BackendOptions options;
    options.kind = kind;
    options.checks = checks_from_environment();
    assign<Error>(options.threads, "threads", threads);
    options.library_folder = library_folder;
    options.tuning_folder = tuning_folder;
    ConnectOptions ranks;
    assign<Error>(ranks.ordinals, "ordinals", ordinals);
    ranks.nccl_paths.assign(nccl_paths.begin(), nccl_paths.end());
    int count = 1;
    assign<Error>(count, "stages", stages);
    const WithoutGil released;
    stages_ = std::make_unique<Stages>(open_stages(options, ranks, count));
    for (const Devices& devices : *stages_) {
      for (const auto& backend : devices.backends) names_.push_back(backend->name());
      if (devices.group) transport_ = devices.group->transport_name();
    }
  }

  ~OpenBackend() {
    if (home_.forked()) static_cast<void>(stages_.release());
  }

  const std::vector<std::string>& names() const { return names_; }
  const std::string& transport() const { return transport_; }

  std::vector<int64_t> free_bytes() {
    std::vector<int64_t> bytes;
    for (const Devices& devices : *held()) {
      for (const auto& backend : devices.backends) bytes.push_back(backend->free_bytes());
    }
    return bytes;
  }

  std::unique_ptr<Stages> take() { return std::move(held()); }

  double measure_bandwidth() {
    // Borrowed, so that no other thread can use it meanwhile.
    const auto give_back = [this](Stages* stages) { stages_.reset(stages); };
    const std::unique_ptr<Stages, decltype(give_back)> borrowed(take().release(), give_back);
    const WithoutGil released;
    Backend& first = *borrowed->front().backends.front();
    first.device().bind_thread();
    return read_bandwidth(first);
  }

 private:
  std::unique_ptr<Stages>& held() {
    home_.refuse_fork();
    require(stages_ != nullptr, "the back end ", names_.front(), " is in use elsewhere");
    return stages_;
  }

  HomeProcess home_;
  std::unique_ptr<Stages> stages_;
  std::vector<std::string> names_;
  std::string transport_;
};

}  // namespace

Stages take_devices(py::handle backend) { return std::move(*backend.cast<OpenBackend&>().take()); }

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
  module.def("prepare_to_connect", &prepare_to_connect, "ordinals"_a);
  module.def("default_threads", &default_cpu_threads);

  py::class_<OpenBackend>(module, "Backend")
      .def(py::init<BackendKind, py::handle, py::handle, py::handle, std::filesystem::path, std::filesystem::path,
                    std::vector<std::filesystem::path>>(),
           "kind"_a, py::kw_only(), "threads"_a = 1, "ordinals"_a = py::make_tuple(0), "stages"_a = 1,
           "library_folder"_a = "", "tuning_folder"_a = "", "nccl_paths"_a = py::tuple())
      .def_property_readonly("names", &OpenBackend::names)
      .def_property_readonly("transport", &OpenBackend::transport)
      .def("free_bytes", &OpenBackend::free_bytes)
      .def("read_bandwidth", &OpenBackend::measure_bandwidth);
}

}  // namespace turbo
