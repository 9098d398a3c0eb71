// hvd._core.tensorflow: what Python tells TensorFlow's kernels.
#include <pybind11/stl.h>

#include <map>
#include <memory>
#include <utility>

#include "bindings/python/bindings.h"
#include "bindings/tensorflow/interrupts.h"
#include "bindings/tensorflow/kernels.h"
#include "bindings/tensorflow/world_view.h"

namespace hvd {
namespace {

// For each id, the set's size and, on its members, its engine.
using ProcessSets = std::map<int, std::pair<int, std::shared_ptr<Engine>>>;

void publish_world(int rank, int local_rank, int local_size, const ProcessSets& process_sets) {
  tf::WorldView world{rank, local_rank, local_size, {}};
  for (const auto& [id, set] : process_sets) {
    const auto& [size, engine] = set;
    world.process_sets[id] = {size, engine};
  }
  tf::publish(std::make_shared<const tf::WorldView>(std::move(world)));
}

}  // namespace

void bind_tensorflow(pybind11::module_& module) {
  module.def_submodule("tensorflow")
      .def("register_kernels", tf::register_kernels)
      .def("watch_interrupts", tf::watch_interrupts)
      .def("publish_world", publish_world)
      .def("withdraw_world", [] { tf::publish(nullptr); });
}

}  // namespace hvd
