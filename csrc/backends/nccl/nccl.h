// The back end that has NCCL carry GPU tensors. It supports every request that has one.
#pragma once

#include <memory>
#include <vector>

#include "backends/backend.h"
#include "backends/nccl/library.h"

namespace hvd {

// `hosts` has an entry for each rank of the world, equal for those on one host. NCCL is loaded at
// the first collective.
std::shared_ptr<Backend> nccl_backend(nccl::Places places, std::vector<int> hosts);

}  // namespace hvd
