// Sending to one rank while receiving from another, from and to any kind of memory.
//
// Cost: nothing extra for the host's. A device's is copied once at each end, a segment at a time,
// while the other segments of the window are on the wire.
#pragma once

#include "collectives/group/group.h"

namespace hvd {

void pairwise_exchange(Group& group, Memory& memory, int to, ByteView outgoing, int from,
                       ByteSpan incoming);

}  // namespace hvd
