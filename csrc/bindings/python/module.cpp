// hvd._core. python/hvd/_core.pyi describes it.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cerrno>
#include <set>
#include <system_error>
#include <utility>

#include "backends/native/native.h"
#include "backends/nccl/nccl.h"
#include "bindings/python/bindings.h"
#include "bindings/python/gil.h"
#include "bindings/python/text.h"
#include "bindings/python/work.h"
#include "common/fork.h"
#include "engine/exit.h"
#include "engine/world.h"

namespace py = pybind11;

namespace hvd {
namespace {

const char* class_name(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::kMismatch: return "MismatchError";
    case ErrorKind::kLocal: return "RankError";
    case ErrorKind::kPeerLost: return "PeerLostError";
    case ErrorKind::kTimeout: return "StallError";
    case ErrorKind::kShutDown: return "ShutdownError";
    case ErrorKind::kOther: break;
  }
  return "HorovodInternalError";
}

void translate(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const Failure& failure) {
    const py::object type = py::module_::import("hvd.exceptions").attr(class_name(failure.kind()));
    const py::object error = type(decoded(failure.what()));
    if (!failure.cause().empty()) error.attr("_cause") = decoded(failure.cause());
    py::set_error(type, error);
  } catch (const Unsupported& error) {
    py::set_error(PyExc_NotImplementedError, decoded(error.what()));
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrno(PyExc_OSError);
  }
}

std::size_t whole_lines(std::size_t bytes) { return bytes / kCacheLine * kCacheLine; }

Settings settings_from(py::handle settings, int spare_cores, int adasum_hosts, std::string host) {
  const auto algorithm = settings.attr("algorithm").cast<std::string>();
  return {
      .tuning = {algorithm == "ring"       ? Algorithm::kRing
                 : algorithm == "doubling" ? Algorithm::kDoubling
                                           : Algorithm::kAuto,
                 whole_lines(settings.attr("segment_bytes").cast<std::size_t>()),
                 settings.attr("gpu").cast<std::string>() != "no-ipc"},
      .fusion_bytes = settings.attr("fusion_bytes").cast<std::size_t>(),
      .alarms = {Seconds(settings.attr("stall_warning_seconds").cast<double>()),
                 Seconds(settings.attr("stall_shutdown_seconds").cast<double>()),
                 settings.attr("warnings").cast<bool>(),
                 settings.attr("tells_stacks").cast<bool>()},
      .spare_cores = spare_cores,
      .adasum_hosts = adasum_hosts,
      .host = std::move(host),
      .reports_at_end = settings.attr("reports_at_end").cast<bool>(),
  };
}

std::shared_ptr<World> make_world(std::shared_ptr<Transport> transport, py::handle settings,
                                  int spare_cores, const std::vector<int>& hosts,
                                  const std::string& host,
                                  const std::optional<nccl::Places>& nccl) {
  std::vector<std::shared_ptr<Backend>> backends;
  if (nccl) backends.push_back(nccl_backend(*nccl, hosts));
  backends.push_back(native_backend());
  const auto adasum_hosts =
      nccl ? static_cast<int>(std::set(hosts.begin(), hosts.end()).size()) : 0;
  auto world = std::make_shared<World>(std::move(transport), std::move(backends),
                                       settings_from(settings, spare_cores, adasum_hosts, host));
  keep_until_all_have_left(world);
  return world;
}

void bind_world(py::module_& module) {
  py::class_<SharedMemory, std::shared_ptr<SharedMemory>>(module, "SharedMemory")
      .def(py::init<int, std::size_t>());
  module.def("shared_bytes_per_rank", [](int size, std::size_t segment_bytes) {
    return shared_layout(size, whole_lines(segment_bytes)).part_bytes();
  });

  module.attr("MOST_PROCESS_SETS") = World::kMostProcessSets;
  py::class_<World, std::shared_ptr<World>>(module, "World")
      .def(py::init(&make_world))
      .def_property_readonly("context_ids", &World::context_ids)
      .def("add_engine", &World::add_engine)
      .def("remove_engine",
           [](World& self, Engine& engine) {
             if (!is_forked_child()) without_gil([&] { self.remove_engine(engine); });
           })
      .def("attend", [](World& self) { without_gil([&] { self.attend(); }); })
      .def("stop",
           [](World& self) {
             if (is_forked_child()) return;
             without_gil([&] { self.stop(); });
             Work::release_dropped();
           })
      .def("leave",
           [](World& self) {
             if (!is_forked_child()) without_gil([&] { self.leave(); });
           })
      .def("all_have_left", [](World& self) { return self.health().control.all_have_left(); })
      .def("release", release)
      .def("ended_cleanly", [](World& self) { return self.health().control.ended_cleanly(); })
      .def("transport_failure",
           [](World& self) -> std::optional<std::string> {
             const std::optional<Failure> failure = self.health().control.failure();
             if (!failure) return std::nullopt;
             return failure->what();
           })
      .def("warn", [](World& self, const std::string& message) { self.health().warn(message); })
      .def("answer", [](World& self,
                        const std::string& stacks) { without_gil([&] { self.answer(stacks); }); })
      .def("start_timeline",
           [](World& self, const std::string& path, bool marks_rounds, bool all_ranks) {
             self.timeline().start(path, {marks_rounds, all_ranks});
           })
      .def("stop_timeline", &World::stop_timeline)
      .def("close_timeline", [](World& self) { self.timeline().close(); })
      .def("parcel_balance",
           [](World& self) {
             self.health().control.poll();
             return self.health().control.parcel_balance();
           })
      .def("ledger",
           [](World& self) {
             const Bytes bytes = self.meter().ledger().write();
             return py::bytes(reinterpret_cast<const char*>(bytes.data()), bytes.size());
           })
      .def("reset_ledger", [](World& self) { self.meter().reset(); });
}

void bind_process(py::module_& module) {
  module.def("guard_exit", guard_exit);
  module.def("await_departures_as_python_ends", [] { Py_AtExit(await_departures); });
  module.def("is_forked_child", is_forked_child);
  module.def("await_departures", [] { without_gil(await_departures); });
  module.def("abort_after", [](double grace, int status) { abort_after(Seconds(grace), status); });
  module.def("vector_paths", vector_paths);
  module.def("use_vector_path", use_vector_path);
}

}  // namespace
}  // namespace hvd

PYBIND11_MODULE(_core, module) {
  module.attr("__version__") = HVD_VERSION;
  py::register_local_exception_translator(hvd::translate);
  hvd::bind_transports(module);
  hvd::bind_engine(module);
  hvd::bind_gpu(module);
  hvd::bind_world(module);
  hvd::bind_process(module);
  hvd::bind_report(module);
  hvd::bind_tensorflow(module);
  hvd::bind_torch(module);
}
