// A call's tensors, from the caller's lists to the request's operands, and back to results.
#pragma once

#include <pybind11/pybind11.h>

#include <vector>

#include "bindings/python/tensor.h"
#include "engine/engine.h"

namespace hvd {

// Keeps the request's memory alive.
class Operands {
 public:
  Operands() = default;

  // `outputs` is None for new ones, `inputs` itself to work in place, or a list of as many. A bad
  // input throws. A fault that the other ranks are unlikely to share would leave them waiting, so
  // it becomes the request's error instead: a bad output, mixed devices, or a GPU's failure.
  Operands(const Engine& engine, Request& request, const pybind11::list& inputs,
           pybind11::handle outputs);

  // One for each input, then an alltoall's received splits or a join's last rank. Call it once.
  pybind11::list results(Request& request) const;

 private:
  class Reader;

  struct Pair {
    Tensor input, output;  // no output if the call is in place, or the back end allocates it
    bool is_callers = false;
  };

  std::vector<Pair> pairs_;
  pybind11::object repeated_;  // the inputs of a call in place, if it lists some tensor twice
};

}  // namespace hvd
