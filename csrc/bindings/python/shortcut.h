// The collectives on one *plain* tensor: contiguous, numeric and in host memory.
//
// Python takes longer to prepare a tensor than ranks take to exchange a small one, and a plain
// tensor needs no preparing. These calls hold no rule of their own. Given anything else they return
// None, and the general path in hvd/_requests.py copies the tensor or explains what is wrong.
#pragma once

#include <pybind11/pybind11.h>

namespace hvd {

void bind_shortcuts(pybind11::module_& module);

}  // namespace hvd
