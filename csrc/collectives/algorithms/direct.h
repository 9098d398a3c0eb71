// Alltoall among the ranks of one host, in which each reads its parts straight from the senders.
//
// Cost: 2 barriers, a system call for each peer, and 1 copy where the shared-memory buffer takes 2.
#pragma once

#include <cstddef>
#include <span>

#include "collectives/memory/memory.h"
#include "collectives/memory/pieces.h"
#include "transport/shm/buffer.h"

namespace hvd {

// As `shared_alltoall`, this rank's own piece included. Returns false, on all ranks alike, if that
// must do the work instead: it moves pieces of this length as fast, or the kernel refused some
// rank.
bool direct_alltoall(ShmBuffer& shm, Memory& memory, std::span<const Piece> outgoing,
                     std::span<const Piece> incoming, std::size_t longest);

}  // namespace hvd
