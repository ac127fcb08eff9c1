// What the parts of the extension share. python/turbo/_core.pyi states what they add up to.
#pragma once

#include <cxxabi.h>
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include <memory>
#include <optional>
#include <string>

#include "turbo/core/error.h"
#include "turbo/core/tensor.h"

namespace turbo {

namespace py = pybind11;

struct Devices;

void bind_specs(py::module_& module);
void bind_backends(py::module_& module);
void bind_check(py::module_& module);
void bind_plan(py::module_& module);
void bind_engine(py::module_& module);
void bind_weights(py::module_& module);

// Takes the devices out of a `_core.Backend`: those of each stage.
std::vector<Devices> take_devices(py::handle backend);

// By NumPy's name for it. Throws ModelError for a type that the runtime lacks.
DType dtype_named(const std::string& name);
// A view, which the array must outlive. A 1-D array is [1, n]. Rows may be strided, but not columns.
// Throws ModelError, which calls the array `name`.
Tensor as_tensor(const py::array& array, const std::string& name = "array");

// Bytes that are not UTF-8, as a path may hold, become U+FFFD.
py::str as_text(const std::string& text);
// A short repr, for messages.
std::string describe(py::handle value);

// For work that may take the GIL. Once the interpreter has begun to exit, it ends a daemon thread that does so by
// unwinding its stack, which aborts the process if it meets a destructor. Such a thread sleeps for ever instead.
template <class Work>
auto or_sleep_at_exit(const Work& work) {
  try {
    return work();
  } catch (abi::__forced_unwind&) {
    for (;;) pause();
  }
}

// Releases the GIL, as pybind11's guard does, but safely for daemon threads.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  ~WithoutGil() {
    or_sleep_at_exit([this] { PyEval_RestoreThread(state_); });
  }
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  PyThreadState* state_;
};

// Stores a Python value in a field, or throws `Kind`, naming the field.
template <class Kind, class T>
void assign(T& field, const char* name, py::handle value) {
  try {
    field = value.cast<T>();
  } catch (const py::cast_error&) {
    if constexpr (std::is_same_v<T, bool>) {
      fail<Kind>(name, ": expected True or False, found ", describe(value));
    } else if constexpr (std::is_integral_v<T>) {
      fail<Kind>(name, ": expected an integer that fits in ", 8 * sizeof(T), std::is_signed_v<T> ? "" : " unsigned",
                 " bits, found ", describe(value));
    } else {
      fail<Kind>(name, std::is_floating_point_v<T> ? ": expected a number, found " : ": cannot be ", describe(value));
    }
  }
}

template <class Kind, class T>
void assign(std::optional<T>& field, const char* name, py::handle value) {
  if (value.is_none()) return field.reset();
  T given{};
  assign<Kind>(given, name, value);
  field = given;
}

// An attribute that refuses a value with `Kind`, and not with pybind11's list of signatures.
template <class Kind, class Owner, class T>
void def_field(py::class_<Owner>& owner, const char* name, T Owner::* field) {
  owner.def_property(
      name, [field](const Owner& self) { return self.*field; },
      [name, field](Owner& self, py::handle value) { assign<Kind>(self.*field, name, value); });
}

}  // namespace turbo
