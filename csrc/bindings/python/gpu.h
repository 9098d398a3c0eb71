// Tensors on the current device, which Python describes with a hvd._gpu.Buffer.
#pragma once

#include <pybind11/pybind11.h>

#include <cstddef>
#include <vector>

#include "device/current.h"
#include "request/arguments.h"
#include "request/request.h"

namespace hvd {

// The caller's streams, each once.
using Streams = std::vector<Stream>;

inline bool is_gpu_buffer(pybind11::handle buffer) { return PyTuple_Check(buffer.ptr()) != 0; }

// `output` may be null.
void add_gpu_operand(Request& request, pybind11::handle input, pybind11::handle output,
                     Streams& streams);

// Orders the request after all that is in the streams now. If the device will not, the request
// carries that error, so that the other ranks do not wait for it.
void follow_streams(Request& request, const Streams& streams, const RankContext& context);

// The result of an allgather or alltoall, on its way into an array of the caller's library.
struct GpuMemory {
  DeviceAllocation data;
  std::size_t bytes;
};

void bind_gpu(pybind11::module_& module);

}  // namespace hvd
