// hvd._core. python/hvd/_core.pyi describes it.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "bindings/python/gpu.h"
#include "bindings/python/requests.h"
#include "bindings/python/shortcut.h"
#include "bindings/python/submission.h"
#include "bindings/python/tensorflow.h"
#include "common/fork.h"
#include "engine/exit.h"
#include "engine/world.h"

namespace py = pybind11;
using namespace py::literals;

namespace hvd {
namespace {

void translate(std::exception_ptr thrown) {
  // A label may have been cut short in mid-character.
  const auto raise = [](py::handle type, const std::string& text) {
    const auto size = static_cast<py::ssize_t>(text.size());
    py::set_error(
        type, py::reinterpret_steal<py::str>(PyUnicode_DecodeUTF8(text.data(), size, "replace")));
  };
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const Failure& failure) {
    raise(py::module_::import("hvd.exceptions").attr("HorovodInternalError"), failure.what());
  } catch (const Unsupported& error) {
    raise(PyExc_NotImplementedError, error.what());
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrno(PyExc_OSError);
  }
}

std::size_t whole_lines(std::size_t bytes) { return bytes / kCacheLine * kCacheLine; }

Settings settings_from(py::handle settings) {
  const auto algorithm = settings.attr("algorithm").cast<std::string>();
  return {
      .tuning = {algorithm == "ring"       ? Algorithm::kRing
                 : algorithm == "doubling" ? Algorithm::kDoubling
                                           : Algorithm::kAuto,
                 whole_lines(settings.attr("segment_bytes").cast<std::size_t>()),
                 settings.attr("gpu").cast<std::string>() != "no-ipc"},
      .fusion_bytes = settings.attr("fusion_bytes").cast<std::size_t>(),
      .stall_warning = Seconds(settings.attr("stall_warning_seconds").cast<double>()),
      .stall_shutdown = Seconds(settings.attr("stall_shutdown_seconds").cast<double>()),
      .warnings = settings.attr("warnings").cast<bool>(),
  };
}

void bind_world(py::module_& module) {
  py::class_<SharedMemory, std::shared_ptr<SharedMemory>>(module, "SharedMemory")
      .def(py::init<int, std::size_t>());
  module.def("shared_bytes_per_rank", [](int size, std::size_t segment_bytes) {
    return shared_layout(size, whole_lines(segment_bytes)).part_bytes();
  });

  py::class_<World, std::shared_ptr<World>>(module, "World")
      .def(py::init([](mpi::Handle comm, int rank, int size, py::handle settings) {
        auto world = std::make_shared<World>(comm, rank, size, settings_from(settings));
        keep_until_all_have_left(world);
        return world;
      }))
      .def("add_engine", &World::add_engine)
      .def("remove_engine",
           [](World& self, Engine& engine) { without_gil([&] { self.remove_engine(engine); }); })
      .def("stop",
           [](World& self) {
             if (!is_forked_child()) without_gil([&] { self.stop(); });
           })
      .def("leave",
           [](World& self) {
             if (!is_forked_child()) without_gil([&] { self.leave(); });
           })
      .def("all_have_left", release_if_all_have_left)
      .def("ended_cleanly", [](World& self) { return self.services().control.ended_cleanly(); })
      .def("warn", [](World& self, const std::string& message) { self.services().warn(message); })
      .def("start_timeline",
           [](World& self, const std::string& path, bool marks_rounds) {
             self.services().timeline.start(path, marks_rounds);
           })
      .def("stop_timeline", [](World& self) { self.services().timeline.stop(); });
}

void bind_process(py::module_& module) {
  module.def(
      "bind_mpi",
      [](const std::string& extension, mpi::Handle world, mpi::Handle byte, int any_source,
         int highest_tag, bool thread_safe) {
        mpi::bind({extension, world, byte, any_source, highest_tag, thread_safe});
      },
      "extension"_a, "world"_a, "byte"_a, "any_source"_a, "highest_tag"_a, "thread_safe"_a);
  module.def(
      "end_mpi_at_exit",
      [](bool finalize, bool alone) {
        end_mpi_at_exit(finalize, alone);
        // Otherwise mpi4py will finalise, in a hook of this kind that runs after ours.
        if (!finalize) Py_AtExit(await_departures);
      },
      "finalize"_a, "alone"_a);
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
  hvd::bind_requests(module);
  hvd::bind_shortcuts(module);
  hvd::bind_world(module);
  hvd::bind_process(module);
  hvd::bind_gpu(module);
  hvd::bind_tensorflow(module);
}
