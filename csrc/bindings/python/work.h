// A submitted request as Python holds it, together with the objects whose memory it uses.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <mutex>

#include "bindings/python/operands.h"
#include "engine/engine.h"

namespace hvd {

class Work {
 public:
  // Submits the request. It makes no progress until it is waited for, or the engine is told to.
  Work(Engine& engine, RequestPtr request, pybind11::handle inputs, pybind11::handle outputs,
       Manner manner);
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;
  ~Work();

  // Lets go of the tensors of all work that was dropped early, and has since ended.
  static void release_dropped();

  // Has waits call `callback(absent_ranks)`: at once if their set has a summons, else if they last.
  static void while_waiting(pybind11::object callback);

  // If it is not, sees that it will be without a wait.
  bool done() const;

  // Waits without the GIL, running Python's signal handlers meanwhile. Returns the results, the
  // same each time, or throws the request's failure.
  pybind11::object wait();

  // `wait`, for the only holder of this work, once.
  pybind11::object run() const;

  // Has `callback()` called on a thread for callbacks, once the request is done.
  void then(pybind11::object callback) const;

 private:
  void await_success() const;
  void between_turns() const;

  std::shared_ptr<Engine> engine_;
  RequestPtr request_;
  Operands operands_;
  std::recursive_mutex making_results_;  // an adapter may let go of the GIL
  pybind11::object results_;
};

}  // namespace hvd
