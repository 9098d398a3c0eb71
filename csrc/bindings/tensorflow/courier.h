// Waits on behalf of the kernels of graphs, which must not block TensorFlow's threads.
//
// The engine's own progress thread lets a unsent build up and polls gently, to hide behind a
// computation. A graph soon has nothing to do but wait, so a thread waits for it as a caller.
#pragma once

#include <memory>

#include "bindings/tensorflow/call.h"
#include "engine/engine.h"

namespace hvd::tf {

class Courier {
 public:
  explicit Courier(std::shared_ptr<Engine> engine);
  Courier(const Courier&) = delete;
  Courier& operator=(const Courier&) = delete;
  // The thread ends once it has seen to the calls that it was given.
  ~Courier();

  Engine& engine() const;
  // Takes a submitted call.
  void see_through(std::shared_ptr<Call> call);

 private:
  struct Queue;
  std::shared_ptr<Queue> queue_;
};

}  // namespace hvd::tf
