// The converter's arithmetic. The caller allocates each target, and may share its rows out among threads.
#include "turbo/bindings/bindings.h"
#include "turbo/weights/finite.h"
#include "turbo/weights/quantize.h"
#include "turbo/weights/unpack.h"

namespace turbo {
namespace {

Tensor as_target(const py::array& array, const char* name) {
  require(array.writeable(), name, " is read-only");
  return as_tensor(array, name);
}

template <void (*kConvert)(const Tensor&, const Tensor&)>
void convert_array(const py::array& source, const py::array& target) {
  const Tensor from = as_tensor(source, "source"), to = as_target(target, "target");
  WithoutGil released;
  kConvert(from, to);
}

void gather_array(const py::array& source, const py::array& order, const py::array& target) {
  const Tensor from = as_tensor(source, "source"), columns = as_tensor(order, "order");
  const Tensor to = as_target(target, "target");
  WithoutGil released;
  gather_nibbles(from, columns, to);
}

bool array_is_finite(const py::array& values) {
  const Tensor tensor = as_tensor(values, "values");
  WithoutGil released;
  return all_finite(tensor);
}

void quantize_array(const py::array& dense, const MatrixFormat& format, const py::array& weight,
                    const py::array& scales, const std::optional<py::array>& zeros,
                    const std::optional<py::array>& emphasis) {
  const Tensor source = as_tensor(dense, "dense");
  HostMatrix target;
  target.shape = {source.rows, source.columns, format};
  target.weight = as_target(weight, "weight");
  target.scales = as_target(scales, "scales");
  if (zeros) target.zeros = as_target(*zeros, "zeros");
  const Tensor by_column = emphasis ? as_tensor(*emphasis, "emphasis") : Tensor{};
  WithoutGil released;
  quantize(source, target, by_column);
}

}  // namespace

void bind_weights(py::module_& module) {
  using namespace py::literals;
  module.def("all_finite", array_is_finite, "values"_a);
  module.def("transpose", convert_array<transpose>, "source"_a, "target"_a);
  module.def("unpack_awq", convert_array<unpack_awq>, "source"_a, "target"_a);
  module.def("gather_nibbles", gather_array, "source"_a, "order"_a, "target"_a);
  module.def("quantize", quantize_array, "dense"_a, "format"_a, "weight"_a, "scales"_a, "zeros"_a = py::none(),
             "emphasis"_a = py::none());
}

}  // namespace turbo
