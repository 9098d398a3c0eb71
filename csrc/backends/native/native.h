// The back end that runs our own algorithms, on host or GPU memory. It supports every request.
#pragma once

#include <memory>

#include "backends/backend.h"

namespace hvd {

std::shared_ptr<Backend> native_backend();

}  // namespace hvd
