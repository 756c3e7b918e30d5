#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "deltarelay/error.h"
#include "deltarelay/system.h"
#include "torch_bridge.h"

namespace deltarelay::python {
namespace {

void bind_system(nb::module_& module) {
  nb::class_<CudaDeviceInfo>(module, "CudaDeviceInfo")
      .def_ro("name", &CudaDeviceInfo::name)
      .def_ro("major", &CudaDeviceInfo::major)
      .def_ro("minor", &CudaDeviceInfo::minor)
      .def_ro("multiprocessors", &CudaDeviceInfo::multiprocessors)
      .def_ro("memory_bytes", &CudaDeviceInfo::memory_bytes);
  nb::class_<SystemInfo>(module, "SystemInfo")
      .def_ro("cpu_instruction_sets", &SystemInfo::cpu_instruction_sets)
      .def_ro("cpu_instruction_set", &SystemInfo::cpu_instruction_set)
      .def_ro("has_cuda", &SystemInfo::has_cuda)
      .def_ro("cuda_devices", &SystemInfo::cuda_devices)
      .def_ro("cuda_error", &SystemInfo::cuda_error);
  module.def("system_info", &system_info);
  module.attr("version") = DELTARELAY_VERSION;
}

/// nanobind already maps the other two errors by their base classes.
void translate_type_error(const std::exception_ptr& exception, void* /*payload*/) {
  try {
    std::rethrow_exception(exception);
  } catch (const TypeError& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  }
}

}  // namespace
}  // namespace deltarelay::python

NB_MODULE(_native, module) {  // NOLINT: the macro's own signature
  using namespace deltarelay::python;
  import_torch();
  nb::set_leak_warnings(false);  // A live autograd graph may hold a context when the interpreter exits.
  nb::register_exception_translator(translate_type_error);
  bind_system(module);
  bind_context(module);
  bind_attention(module);
  bind_convolution(module);
  bind_delta_rule(module);
  bind_forecast(module);
  bind_logprobs(module);
  bind_mixer(module);
  bind_norm(module);
  bind_sparse(module);
}
