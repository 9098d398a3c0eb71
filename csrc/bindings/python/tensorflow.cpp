#include "bindings/python/tensorflow.h"

#include <pybind11/stl.h>

#include <map>
#include <memory>
#include <utility>

#include "bindings/tensorflow/interrupts.h"
#include "bindings/tensorflow/job.h"
#include "bindings/tensorflow/kernels.h"

namespace hvd {
namespace {

// For each id, the set's size and, on its members, its engine.
using ProcessSets = std::map<int, std::pair<int, std::shared_ptr<Engine>>>;

void publish_job(int rank, int local_rank, int local_size, const ProcessSets& process_sets) {
  tf::Job job{rank, local_rank, local_size, {}};
  for (const auto& [id, set] : process_sets) {
    const auto& [size, engine] = set;
    job.process_sets[id] = {size, engine ? std::make_shared<tf::Courier>(engine) : nullptr};
  }
  tf::publish(std::make_shared<const tf::Job>(std::move(job)));
}

}  // namespace

void bind_tensorflow(pybind11::module_& core) {
  core.def_submodule("tensorflow")
      .def("register_kernels", tf::register_kernels)
      .def("watch_interrupts", tf::watch_interrupts)
      .def("publish_job", publish_job)
      .def("withdraw_job", [] { tf::publish(nullptr); });
}

}  // namespace hvd
