// hvd._core.tensorflow: what Python tells TensorFlow's kernels.
#pragma once

#include <pybind11/pybind11.h>

namespace hvd {

void bind_tensorflow(pybind11::module_& core);

}  // namespace hvd
