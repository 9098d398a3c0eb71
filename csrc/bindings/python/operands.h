// A call's tensors, from the caller's lists to the request's operands, and back to results.
#pragma once

#include <pybind11/pybind11.h>

#include "bindings/python/tensor.h"
#include "engine/engine.h"

namespace hvd {

// Keeps the request's memory alive.
class Operands {
 public:
  Operands() = default;

  // Both are lists. `outputs` is null for new ones, or `inputs` itself for an allreduce or a
  // broadcast in place. A bad input throws. A fault that the other ranks are unlikely to share
  // would leave them waiting, so it becomes the request's error instead: a bad output, mixed
  // devices, or a GPU's failure.
  Operands(const Engine& engine, Request& request, pybind11::handle inputs,
           pybind11::handle outputs, bool blocking, bool exclusive);

  // One for each input, then an alltoall's received splits or a join's last rank. Call it once.
  pybind11::object results(Request& request) const;

 private:
  class Reader;

  struct Pair {
    Tensor input, output;  // no output if the call is in place, or the back end allocates it
    bool is_callers = false;
  };

  bool blocking_ = false;  // if not, the caller may touch the tensors before their results
  SmallVector<Pair, 1> pairs_;
  pybind11::object in_place_;  // the list of inputs, if it serves as that of the results
};

}  // namespace hvd
