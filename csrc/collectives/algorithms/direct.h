// Collectives among the ranks of one host, which copy straight between each other's tensors.
//
// They take 1 copy where the shared-memory buffer takes 2, but the kernel must pin every page. Each
// returns false, on all ranks alike, if it refused some rank. The outputs then hold anything.
#pragma once

#include <cstddef>
#include <span>

#include "collectives/memory/memory.h"
#include "collectives/memory/pieces.h"
#include "transport/shm/buffer.h"

namespace hvd {

// As `shared_alltoall`. Each rank reads its parts from their senders.
// Cost: 2 barriers, and a system call for each peer, at any length up to a stride.
bool direct_alltoall(ShmBuffer& shm, Memory& memory, std::span<const Piece> outgoing,
                     std::span<const Piece> incoming, std::size_t longest);

// The root writes the first n-th to each of the others while they read the rest.
// Cost: likewise, and each rank copies S (n - 1) / n bytes. Out of place, the root has its own
// result to copy and does not help.
bool direct_broadcast(ShmBuffer& shm, Memory& memory, Piece data, int root);

}  // namespace hvd
