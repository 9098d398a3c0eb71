// The parts of hvd._core. python/hvd/_core.pyi describes them.
#pragma once

#include <pybind11/pybind11.h>

namespace hvd {

void bind_engine(pybind11::module_& module);
void bind_tensorflow(pybind11::module_& module);
void bind_gpu(pybind11::module_& module);
void bind_report(pybind11::module_& module);
void bind_torch(pybind11::module_& module);
void bind_transports(pybind11::module_& module);

}  // namespace hvd
