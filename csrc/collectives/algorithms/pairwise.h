// Alltoall over the transport. At step d, each rank sends to the one d after it while it receives
// from the one d before it.
//
// Cost: n - 1 steps, and each byte is sent once.
#pragma once

#include <span>

#include "collectives/group/group.h"
#include "collectives/memory/pieces.h"

namespace hvd {

// For blocks of any length, so a step ends before the next begins. A device's data is copied once
// at each end, a segment at a time, while the other segments of the window are on the wire.
void pairwise_alltoall(Group& group, Memory& memory, std::span<const Piece> outgoing,
                       std::span<const Piece> incoming);

// For short blocks of host memory, among the ranks of this one's rail. The steps overlap, since
// each would otherwise spend as long on latency as on bytes. This rank's own block is left alone.
void pairwise_alltoall_on_rail(Group& group, std::span<const Piece> outgoing,
                               std::span<const Piece> incoming, std::size_t longest);

}  // namespace hvd
