// The world as kernels see it. A graph holds only the ids of process sets, and looks them up each
// time that it runs, so it survives a shutdown and a resize.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "bindings/tensorflow/c_api.h"
#include "engine/engine.h"

namespace hvd::tf {

struct ProcessSet {
  int size = 0;
  std::shared_ptr<Engine> engine;  // null on ranks outside the set
};

struct WorldView {
  int rank = 0, local_rank = 0, local_size = 0;
  std::map<int, ProcessSet> process_sets;

  // These throw Error, which names `operation`.
  const ProcessSet& process_set(int id, std::string_view operation) const;
  Engine& engine(int id, std::string_view operation) const;
};

// Null stands for the time outside `init` and `shutdown`, when `current_world` throws Error.
void publish(std::shared_ptr<const WorldView> world);
std::shared_ptr<const WorldView> current_world(std::string_view operation);

}  // namespace hvd::tf
