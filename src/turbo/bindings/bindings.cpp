#include "turbo/bindings/bindings.h"

namespace turbo {

DType dtype_named(const std::string& name) {
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16, DType::i32, DType::u16, DType::u8}) {
    if (concat(dtype) == name) return dtype;
  }
  fail<ModelError>("the type ", name, " is not supported");
}

Tensor as_tensor(const py::array& array, const std::string& name) {
  const py::ssize_t axes = array.ndim();
  require<ModelError>(axes == 1 || axes == 2, name, ": expected 1 or 2 dimensions, found ", axes);
  Tensor tensor;
  try {
    const DType dtype = dtype_named(py::str(array.dtype()));  // another byte order prints as ">f4"
    tensor = Tensor::host(array.data(), dtype, axes == 1 ? 1 : array.shape(0), array.shape(axes - 1));
  } catch (const ModelError& error) {
    fail<ModelError>(name, ": ", error.what());
  }
  if (tensor.size() == 0) return tensor;

  const int64_t element = size_of(tensor.dtype);
  const int64_t row_bytes = tensor.rows == 1 ? tensor.columns * element : array.strides(0);
  require<ModelError>((tensor.columns == 1 || array.strides(axes - 1) == element) &&
                          row_bytes >= tensor.columns * element && row_bytes % element == 0 &&
                          reinterpret_cast<uintptr_t>(tensor.data) % element == 0,
                      name, ": expected an aligned array with contiguous rows");
  tensor.stride = row_bytes / element;
  return tensor;
}

py::str as_text(const std::string& text) { return py::bytes(text).attr("decode")("utf-8", "replace"); }

std::string describe(py::handle value) {
  try {
    return py::str(py::module_::import("reprlib").attr("repr")(value));
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_ValueError)) throw;
    return "a value too long to print";
  }
}

}  // namespace turbo
