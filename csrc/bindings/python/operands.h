// A call's tensors, from the caller's lists to the request's operands, and back to results.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <vector>

#include "bindings/python/tensor.h"
#include "engine/engine.h"

namespace hvd {

// How Python made a call.
struct Manner {
  bool blocking;   // if not, the caller may touch the tensors before their results
  bool bare;       // one tensor in and one result out, neither in a list
  bool exclusive;  // the program cannot reach the tensors meanwhile
  bool flat;       // only their numbers of elements count
  bool in_parts;   // the inputs are each rank's rows of one
};

// Keeps the request's memory alive.
class Operands {
 public:
  // `outputs` is null for new ones, or `inputs` itself for an allreduce or a
  // broadcast in place. A message without them is being sent. A bad input throws. A fault that the
  // other ranks are unlikely to share would leave them waiting, so it becomes the request's error
  // instead: a bad output, mixed devices, or a GPU's failure.
  Operands(const Engine& engine, Request& request, pybind11::handle inputs,
           pybind11::handle outputs, Manner manner);

  // One for each input, then an alltoall's received splits or a join's last rank; or of a bare
  // call, its one result. Call it once.
  pybind11::object results(Request& request) const;

 private:
  class Reader;

  struct Pair {
    Tensor input, output;  // no output if the call is in place, or the back end allocates it
    std::shared_ptr<Tensor> offered;  // see Operand::offer
    bool is_callers = false;
  };

  void read_lists(Reader& reader, pybind11::handle inputs, pybind11::handle outputs);
  pybind11::object result(Request& request, std::size_t index) const;

  Manner manner_{};
  SmallVector<Pair, 1> pairs_;
  std::vector<Tensor> later_parts_;
  pybind11::object in_place_;  // the list of inputs, if it serves as that of the results
};

}  // namespace hvd
