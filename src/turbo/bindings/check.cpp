#include "turbo/bindings/bindings.h"
#include "turbo/check/cases.h"
#include "turbo/engine/run/team.h"
#include "turbo/ops/kv_quantize.h"

namespace turbo {
namespace {

using namespace py::literals;

// The op suite on one device, a case at a time, so that Python can be interrupted between them.
class Suite {
 public:
  explicit Suite(py::handle backend)
      : subject_(take_devices(backend).front().subjects.at(0)), cases_(check::all_cases(subject_.kind)) {}

  std::vector<std::pair<std::string, std::string>> cases() const {
    std::vector<std::pair<std::string, std::string>> names;
    for (const check::Case& listed : cases_) names.emplace_back(listed.op, listed.name);
    return names;
  }

  check::Verdict run(size_t index) const { return check::try_case(subject_, cases_.at(index)); }

 private:
  check::Subject subject_;
  std::vector<check::Case> cases_;
};

// What a cache of 8 or 4 bits gives back for one key or value, still rotated.
std::vector<float> round_head(std::vector<float> head, int bits) {
  const int head_dim = head.size();
  require(head_dim % 8 == 0 && head_dim > 0 && head_dim <= kMaxHeadDim, "a head cannot have ", head_dim, " dimensions");
  require(bits == 8 || bits == 4, "expected 8 or 4 bits, found ", bits);
  dequantize_head(quantize_head(head.data(), head_dim, bits), head_dim, bits, head.data());
  return head;
}

}  // namespace

void bind_check(py::module_& module) {
  module.def("round_head", &round_head, "head"_a, "bits"_a);
  py::class_<check::Verdict>(module, "Verdict")
      .def_readonly("share", &check::Verdict::share)
      .def_property_readonly("failure", [](const check::Verdict& self) { return as_text(self.failure); })
      .def_readonly("fatal", &check::Verdict::fatal);
  py::class_<Suite>(module, "Suite")
      .def(py::init<py::handle>(), "backend"_a)
      .def("cases", &Suite::cases)
      .def("run", &Suite::run, "index"_a, py::call_guard<WithoutGil>());
}

}  // namespace turbo
