#include "bindings/python/requests.h"

#include <pybind11/stl.h>

#include <utility>
#include <vector>

#include "bindings/python/buffers.h"
#include "bindings/python/call.h"
#include "bindings/python/gpu.h"
#include "bindings/python/submission.h"
#include "request/arguments.h"

namespace py = pybind11;

namespace hvd {
namespace {

void add_operand(Request& request, py::handle input, py::handle output, Streams& streams) {
  if (is_gpu_buffer(input)) return add_gpu_operand(request, input, output, streams);
  std::byte* in = borrow(input, &request.signature.tensors.emplace_back());
  std::byte* out = output.is(input) ? in : nullptr;
  if (output && out == nullptr) out = borrow(output, nullptr);
  request.operands.push_back({in, out});
}

// `inputs` is a list of buffers, and `outputs` likewise if the caller provides any.
// In their place, a string says why this rank cannot do its part.
void add_operands(const Engine& engine, Request& request, py::handle inputs,
                  py::handle outputs = {}) {
  Streams streams;
  if (PyUnicode_Check(inputs.ptr())) {
    request.signature.error = inputs.cast<std::string>();
    return;
  }
  for (py::ssize_t i = 0; i < PyList_Size(inputs.ptr()); ++i) {
    add_operand(request, PyList_GetItem(inputs.ptr(), i),
                outputs ? PyList_GetItem(outputs.ptr(), i) : nullptr, streams);
  }
  if (!streams.empty()) follow_streams(request, streams, engine.rank_context());
}

template <Kind kKind>
Submission reduction(Engine& engine, py::handle inputs, py::handle outputs, py::handle name, int op,
                     py::handle prescale, py::handle postscale, bool grouped, bool blocking) {
  const Call call(engine, kKind, name);
  add_operands(engine, *call.request, inputs, outputs);
  call.set_reduction(op, prescale, postscale);
  call.request->grouped = grouped;
  return {engine, call.request, {inputs, outputs}, blocking};
}

Submission allgather(Engine& engine, py::handle inputs, py::handle name, bool joinable,
                     bool grouped, bool blocking) {
  const Call call(engine, Kind::kAllgather, name);
  add_operands(engine, *call.request, inputs);
  call.request->grouped = grouped;
  call.request->signature.joinable = joinable;
  return {engine, call.request, {inputs}, blocking};
}

Submission broadcast(Engine& engine, py::handle inputs, py::handle outputs, py::handle name,
                     py::handle root, bool blocking) {
  const Call call(engine, Kind::kBroadcast, name);
  add_operands(engine, *call.request, inputs, outputs);
  call.set_root(root);
  return {engine, call.request, {inputs, outputs}, blocking};
}

Submission alltoall(Engine& engine, py::handle inputs, py::handle name,
                    std::vector<std::int64_t> splits, bool blocking) {
  const Call call(engine, Kind::kAlltoall, name);
  add_operands(engine, *call.request, inputs);
  call.request->splits = std::move(splits);
  return {engine, call.request, {inputs}, blocking};
}

RequestPtr barrier(Engine& engine, Kind kind) {
  auto request = std::make_shared<Request>();
  request->signature.kind = kind;
  Submission(engine, request, {}, true).wait();
  return request;
}

py::list take_gathered(const Submission& submission) {
  Request& request = submission.request();
  py::list results;
  for (std::size_t i = 0; i < request.operands.size(); ++i) {
    Operand& operand = request.operands[i];
    const auto bytes = operand.gathered_rows * request.signature.tensors[i].row_bytes();
    if (request.done && request.signature.tensors[i].on_device) {
      GpuMemory memory{std::move(operand.gathered_on_device), bytes};
      results.append(py::make_tuple(std::move(memory), operand.gathered_rows));
      continue;
    }
    if (!request.done || !operand.gathered) throw std::logic_error("there is no result to take");
    results.append(
        py::make_tuple(as_array(std::move(operand.gathered), bytes), operand.gathered_rows));
  }
  return results;
}

// The engine's own rules, for use before there is a tensor.
void check_adasum(const std::vector<int>& members, int rank, bool is_global) {
  Request request;
  request.signature.kind = Kind::kAllreduce;
  request.signature.op = Op::kAdasum;
  check_arguments(request, {members, rank, is_global});
}

}  // namespace

void bind_requests(py::module_& module) {
  py::class_<Submission>(module, "Request")
      .def("done", &Submission::poll)
      .def("wait", &Submission::wait)
      .def("take_gathered", take_gathered)
      .def_property_readonly("received_splits",
                             [](const Submission& self) { return self.request().received_splits; });

  py::class_<Engine, std::shared_ptr<Engine>>(module, "Engine")
      .def_property_readonly("rank", &Engine::rank)
      .def_property_readonly("size", &Engine::size)
      .def_property_readonly("data_bytes_sent",
                             [](const Engine& self) { return self.protocol().data_bytes_sent(); })
      .def_property_readonly("butterfly_traffic",
                             [](const Engine& self) {
                               const Traffic sent = self.protocol().butterfly_traffic();
                               return std::pair(sent.messages, sent.bytes);
                             })
      .def("own_rows", &Engine::own_rows)
      .def("allreduce", reduction<Kind::kAllreduce>)
      .def("reducescatter", reduction<Kind::kReducescatter>)
      .def("allgather", allgather)
      .def("broadcast", broadcast)
      .def("alltoall", alltoall)
      .def("barrier", [](Engine& self) { barrier(self, Kind::kBarrier); })
      .def("join", [](Engine& self) { return barrier(self, Kind::kJoin)->last_to_join; });

  module.def("check_adasum", check_adasum);
}

}  // namespace hvd
