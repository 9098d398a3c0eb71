// Where Python's bootstraps make their transports. No other file above transport/ names one.
#include <pybind11/stl.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "bindings/python/bindings.h"
#include "bindings/python/gil.h"
#include "transport/link.h"
#include "transport/mpi/transport.h"
#include "transport/single.h"
#include "transport/tcp/transport.h"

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

tcp::Pass pass_from(const std::string& bytes) {
  tcp::Pass pass;
  if (bytes.size() != pass.size()) throw py::value_error("a pass has the wrong length");
  std::memcpy(pass.data(), bytes.data(), pass.size());
  return pass;
}

using LineFields = std::tuple<std::string, std::uint16_t, std::string, std::string>;

std::shared_ptr<tcp::TcpTransport> open_tcp(int rank, int listener,
                                            const std::vector<LineFields>& fields, double silence) {
  std::vector<tcp::Line> lines;
  lines.reserve(fields.size());
  for (const auto& [address, port, shown, expected] : fields)
    lines.push_back({{address, port}, pass_from(shown), pass_from(expected)});
  return std::make_shared<tcp::TcpTransport>(rank, tcp::Socket::copy_of(listener), std::move(lines),
                                             Seconds(silence));
}

// Polls `is_over` on a link to `peer`, and runs Python's signal handlers meanwhile.
template <class IsOver>
void converse(tcp::TcpTransport& transport, int peer, IsOver is_over) {
  Channel channel(transport, tcp::TcpTransport::kBootstrapChannel, {peer});
  const std::unique_ptr<Link> link = channel_link(channel, 0);
  for (Backoff backoff; !is_over(*link);) {
    without_gil([&] { backoff.pause({}); });
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  }
}

void bind_tcp(py::module_& module) {
  using tcp::TcpTransport;
  py::class_<TcpTransport, Transport, std::shared_ptr<TcpTransport>>(module, "TcpTransport")
      .def(py::init(&open_tcp))
      .def("send",
           [](TcpTransport& self, int peer, std::string_view message) {
             converse(self, peer,
                      [&](Link& link) { return link.send(std::as_bytes(std::span(message))); });
           })
      .def("receive",
           [](TcpTransport& self, int peer) {
             py::bytes received;
             converse(self, peer, [&](Link& link) {
               const std::optional<ByteView> message = link.peek();
               if (message)
                 received = {reinterpret_cast<const char*>(message->data()), message->size()};
               return message.has_value();
             });
             return received;
           })
      .def("close", &TcpTransport::close);
}

}  // namespace

void bind_transports(py::module_& module) {
  const py::class_<Transport, std::shared_ptr<Transport>> transport(module, "Transport");

  bind_tcp(module);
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
