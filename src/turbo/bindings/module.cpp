#include <new>
#include <system_error>

#include "turbo/bindings/bindings.h"

namespace turbo {
namespace {

// The class is looked up late, because importing turbo.errors imports the package, which imports this module.
void raise_as(const char* name, const char* message) {
  py::set_error(py::module_::import("turbo.errors").attr(name), as_text(message));
}

void translate(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const ModelError& error) {
    raise_as("ModelError", error.what());
  } catch (const RequestError& error) {
    raise_as("RequestError", error.what());
  } catch (const OutOfMemoryError& error) {
    raise_as("OutOfMemoryError", error.what());
  } catch (const DeviceError& error) {
    raise_as("DeviceError", error.what());
  } catch (const Error& error) {
    raise_as("Error", error.what());
  } catch (const std::bad_alloc&) {
    raise_as("OutOfMemoryError", "the host is out of memory");
  } catch (const std::system_error& error) {
    raise_as("Error", concat("the system refused a request: ", error.what()).c_str());
  }
}

}  // namespace
}  // namespace turbo

PYBIND11_MODULE(_core, module) {
  module.doc() = "The C++ runtime. Private to turbo.";
  pybind11::register_local_exception_translator(turbo::translate);
  turbo::bind_specs(module);
  turbo::bind_weights(module);
  turbo::bind_backends(module);
  turbo::bind_check(module);
  turbo::bind_plan(module);
  turbo::bind_engine(module);
}
