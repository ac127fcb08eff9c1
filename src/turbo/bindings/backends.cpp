#include <pybind11/native_enum.h>
#include <pybind11/stl/filesystem.h>

#include <set>

#include "turbo/backends/connect.h"
#include "turbo/backends/factory.h"
#include "turbo/bindings/bindings.h"
#include "turbo/engine/home_process.h"
#include "turbo/engine/team.h"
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

Devices open_devices(BackendOptions options, const ConnectOptions& ranks) {
  require(!ranks.ordinals.empty(), "ordinals: expected one for each rank, found none");
  Devices devices;
  std::vector<Backend*> opened;
  std::set<int> checked;
  for (const int ordinal : ranks.ordinals) {
    options.ordinal = ordinal;
    opened.push_back(devices.backends.emplace_back(open_backend(options)).get());
    if (options.kind != BackendKind::reference &&
        checked.insert(options.kind == BackendKind::cuda ? ordinal : 0).second) {
      devices.subjects.push_back(subject_of(options));
    }
  }
  if (opened.size() == 1) return devices;
  devices.group = connect(opened, ranks);
  devices.share_a_card = std::set(ranks.ordinals.begin(), ranks.ordinals.end()).size() < opened.size();
  return devices;
}

// Holds the ranks' back ends, open and connected, until an Engine takes them over.
class OpenBackend {
 public:
  OpenBackend(BackendKind kind, py::handle threads, py::handle ordinals, const std::filesystem::path& library_folder,
              const std::filesystem::path& tuning_folder, const std::vector<std::filesystem::path>& nccl_paths) {
    BackendOptions options;
    options.kind = kind;
    options.checks = checks_from_environment();
    assign<Error>(options.threads, "threads", threads);
    options.library_folder = library_folder;
    options.tuning_folder = tuning_folder;
    ConnectOptions ranks;
    assign<Error>(ranks.ordinals, "ordinals", ordinals);
    ranks.nccl_paths.assign(nccl_paths.begin(), nccl_paths.end());
    const WithoutGil released;
    devices_ = std::make_unique<Devices>(open_devices(options, ranks));
    for (const auto& backend : devices_->backends) names_.push_back(backend->name());
    if (devices_->group) transport_ = devices_->group->transport_name();
  }

  ~OpenBackend() {
    if (home_.forked()) static_cast<void>(devices_.release());
  }

  const std::vector<std::string>& names() const { return names_; }
  const std::string& transport() const { return transport_; }

  std::vector<int64_t> free_bytes() {
    std::vector<int64_t> bytes;
    for (const auto& backend : held()->backends) bytes.push_back(backend->free_bytes());
    return bytes;
  }

  std::unique_ptr<Devices> take() { return std::move(held()); }

  double measure_bandwidth() {
    // Borrowed, so that no other thread can use it meanwhile.
    const auto give_back = [this](Devices* devices) { devices_.reset(devices); };
    const std::unique_ptr<Devices, decltype(give_back)> borrowed(take().release(), give_back);
    const WithoutGil released;
    Backend& first = *borrowed->backends.front();
    first.device().bind_thread();
    return read_bandwidth(first);
  }

 private:
  std::unique_ptr<Devices>& held() {
    home_.refuse_fork();
    require(devices_ != nullptr, "the back end ", names_.front(), " is in use elsewhere");
    return devices_;
  }

  HomeProcess home_;
  std::unique_ptr<Devices> devices_;
  std::vector<std::string> names_;
  std::string transport_;
};

}  // namespace

Devices take_devices(py::handle backend) { return std::move(*backend.cast<OpenBackend&>().take()); }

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
      .def(py::init<BackendKind, py::handle, py::handle, std::filesystem::path, std::filesystem::path,
                    std::vector<std::filesystem::path>>(),
           "kind"_a, py::kw_only(), "threads"_a = 1, "ordinals"_a = py::make_tuple(0), "library_folder"_a = "",
           "tuning_folder"_a = "", "nccl_paths"_a = py::tuple())
      .def_property_readonly("names", &OpenBackend::names)
      .def_property_readonly("transport", &OpenBackend::transport)
      .def("free_bytes", &OpenBackend::free_bytes)
      .def("read_bandwidth", &OpenBackend::measure_bandwidth);
}

}  // namespace turbo
