// What comes between the match and the transfer, in any back end: outputs, a joined rank's zeros,
// an alltoall's splits, and copies of inputs that their outputs would overwrite.
#pragma once

#include <cstddef>

#include "backends/common/device_memory.h"
#include "collectives/group/group.h"
#include "request/task.h"

namespace hvd {

// Collective. The request may get an `error`, on all members alike. `device` may be null if no
// tensor lies there. Returns an alltoall's longest block on any rank, in bytes.
std::size_t prepare(Group& group, DeviceMemory* device, const Task& task);

}  // namespace hvd
