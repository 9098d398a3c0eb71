// Signature::may_overflow for float16 on a GPU, whose values are not there yet at submission.
#pragma once

#include "backends/common/device_memory.h"
#include "collectives/group/group.h"
#include "request/request.h"

namespace hvd {

// Collective, after `prepare`. Sets the flag on every member if any has a value that is too large.
// Cost, for a request with such tensors: the GPU reads them once, and then one butterfly.
void look_for_overflow(Group& group, DeviceMemory& device, Request& request);

}  // namespace hvd
