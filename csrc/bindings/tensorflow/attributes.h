// What a collective's node says about itself, read once when its kernel is made.
#pragma once

#include <string>

#include "bindings/tensorflow/c_api.h"
#include "request/signature.h"

namespace hvd::tf {

struct Attributes {
  // Throws Error.
  Attributes(Construction* node, Kind kind);

  Signature signature;  // but for the tensors
  int process_set = 0;
  bool eager = false;     // the caller blocks, and calls are paired by their order
  bool by_frame = false;  // the iterations of an outer loop may overlap
  std::string name;       // by which the nodes of graphs are paired
  std::string advice;     // to follow the message of a mismatch
};

int int_attribute(Construction* node, const char* name);
std::string string_attribute(Construction* node, const char* name);

}  // namespace hvd::tf
