// Where Python's bootstraps make their transports. No other file above transport/ names one.
#include <memory>
#include <string>

#include "bindings/python/bindings.h"
#include "transport/mpi/transport.h"
#include "transport/single.h"

namespace py = pybind11;
using namespace py::literals;

namespace hvd {

void bind_transports(py::module_& module) {
  const py::class_<Transport, std::shared_ptr<Transport>> transport(module, "Transport");

  module.def("single_transport",
             []() -> std::shared_ptr<Transport> { return std::make_shared<SingleTransport>(); });

  module.def_submodule("mpi")
      .def(
          "bind",
          [](const std::string& extension, mpi::Handle world, mpi::Handle byte, int any_source,
             int highest_tag, bool thread_safe) {
            mpi::bind({extension, world, byte, any_source, highest_tag, thread_safe});
          },
          "extension"_a, "world"_a, "byte"_a, "any_source"_a, "highest_tag"_a, "thread_safe"_a)
      .def("transport", mpi::open_transport)
      .def("finalize_at_exit", mpi::finalize_at_exit);
}

}  // namespace hvd
