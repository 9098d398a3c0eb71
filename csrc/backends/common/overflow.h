// Layout::may_overflow for float16 on a GPU, whose values are not there yet at submission.
#pragma once

#include <initializer_list>
#include <span>

#include "backends/common/device_memory.h"
#include "collectives/group/group.h"
#include "request/task.h"

namespace hvd {

// Collective, after `prepare`, for the tasks with one of these ops. Sets a tensor's flag on every
// member if any has a value in it that is too large.
// Cost, if there are such tensors: the GPU reads them once, and then one butterfly.
void look_for_overflow(Group& group, DeviceMemory& device, std::span<const Task> tasks,
                       std::initializer_list<Op> ops);

}  // namespace hvd
