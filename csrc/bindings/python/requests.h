#pragma once

#include <pybind11/pybind11.h>

namespace hvd {

// Adds the classes Engine and Request to the module. python/hvd/_core.pyi describes them.
void bind_requests(pybind11::module_& module);

}  // namespace hvd
