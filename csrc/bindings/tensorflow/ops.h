// The definitions of the ops: their inputs, outputs, attributes and shapes.
#pragma once

#include <string>

#include "request/signature.h"

namespace hvd::tf {

// Gives one of this rank's numbers, such as its rank, at the time when it runs.
inline constexpr const char* kQueryOp = "HorovodQuery";

// "HorovodAllreduce", and so on.
std::string op_type(Kind kind);

// These throw Error.
void define_collective(Kind kind);
void define_query();

}  // namespace hvd::tf
