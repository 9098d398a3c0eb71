#pragma once

#include <memory>
#include <vector>

#include "transport/transport.h"

namespace hvd::tests {

// A transport for each of `size` threads. No receive may be left when the last of them goes.
std::vector<std::shared_ptr<Transport>> threaded_transports(int size);

}  // namespace hvd::tests
