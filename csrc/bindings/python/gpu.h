// Tensors on the current device, which Python describes with a hvd._arrays.gpu.Buffer.
#pragma once

#include <pybind11/pybind11.h>

#include <cstddef>
#include <vector>

#include "device/current.h"
#include "request/signature.h"

namespace hvd {

// The caller's streams, each once.
using Streams = std::vector<Stream>;

inline bool is_gpu_buffer(pybind11::handle buffer) { return PyTuple_Check(buffer.ptr()) != 0; }

// The buffer's data. Fills in `layout`, if given, and adds the buffer's stream to `streams`.
std::byte* borrow_from_gpu(pybind11::handle buffer, Layout* layout, Streams& streams);

}  // namespace hvd
