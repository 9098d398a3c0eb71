#pragma once

#include <functional>

#include "bindings/tensorflow/c_api.h"

namespace hvd::tf {

// Turns the callback that an asynchronous kernel is given into one that outlives the kernel's
// compute function. Call this from that function, and the result exactly once.
std::function<void()> keep(DoneCallback* done);

}  // namespace hvd::tf
