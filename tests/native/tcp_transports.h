#pragma once

#include <memory>
#include <vector>

#include "transport/transport.h"

namespace hvd::tests {

// A TCP transport on loopback for each of `size` threads.
std::vector<std::shared_ptr<Transport>> tcp_transports(int size);

}  // namespace hvd::tests
