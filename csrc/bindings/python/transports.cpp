// Where Python's bootstraps make their transports. No other file above transport/ names one.
#include <algorithm>
#include <memory>
#include <span>
#include <string>

#include "bindings/python/bindings.h"
#include "transport/mpi/transport.h"
#include "transport/single.h"

namespace py = pybind11;
using namespace py::literals;

namespace hvd {
namespace {

// ABIs lay out an MPI_Status differently, so this has mpi4py mark the source in one.
std::size_t source_field() {
  constexpr int kMark = 0x5eed;
  const py::module_ mpi = py::module_::import("mpi4py.MPI");
  const py::object status = mpi.attr("Status")();
  status.attr("Set_source")(kMark);
  const std::span fields(
      static_cast<const int*>(PyLong_AsVoidPtr(mpi.attr("_addressof")(status).ptr())),
      mpi.attr("_sizeof")(status).cast<std::size_t>() / sizeof(int));
  return std::ranges::find(fields, kMark) - fields.begin();
}

}  // namespace

void bind_transports(py::module_& module) {
  const py::class_<Transport, std::shared_ptr<Transport>> transport(module, "Transport");

  module.def("single_transport",
             []() -> std::shared_ptr<Transport> { return std::make_shared<SingleTransport>(); });

  module.def_submodule("mpi")
      .def(
          "bind",
          [](const std::string& extension, mpi::Handle world, mpi::Handle byte, int any_source,
             int highest_tag, bool thread_safe) {
            mpi::bind(
                {extension, world, byte, any_source, source_field(), highest_tag, thread_safe});
          },
          "extension"_a, "world"_a, "byte"_a, "any_source"_a, "highest_tag"_a, "thread_safe"_a)
      .def("transport", mpi::open_transport)
      .def("finalize_at_exit", mpi::finalize_at_exit);
}

}  // namespace hvd
