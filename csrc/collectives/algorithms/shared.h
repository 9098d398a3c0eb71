// Collectives among the ranks of one host, through its shared-memory buffer, one segment at a time.
// Chunk i belongs to local rank i; there may be fewer chunks than ranks.
#pragma once

#include <cstddef>
#include <span>

#include "collectives/memory/memory.h"
#include "collectives/memory/pieces.h"
#include "reduce/reduce.h"
#include "transport/shm/buffer.h"

namespace hvd {

// Every rank posts its input for the chunks of the others. Each owner sums its chunk in rank order,
// and writes the sum over one of the summands, from where the others copy it.
// Cost: 2 barriers a segment; each rank copies 2 S (n - 1) / n bytes and sums n inputs of S / n.
void shared_allreduce(ShmBuffer& shm, Memory& memory, std::span<const Pieces> chunks,
                      const Reduction& reduction);

// The first half of that. Writes only this rank's own chunk, in the form `result`.
// Cost: 1 barrier a segment; each rank copies S (n - 1) / n bytes.
void shared_reducescatter(ShmBuffer& shm, Memory& memory, std::span<const Pieces> chunks,
                          const Reduction& reduction, Form result);

// Every owner posts its chunk, and all write it to their outputs.
// Cost: 1 barrier a segment; each rank copies S + S / n bytes.
void shared_allgather(ShmBuffer& shm, Memory& memory, std::span<const Pieces> chunks);

// The others copy each part as soon as the root has posted it. The root waits only to reuse a slot.
// Cost: each rank copies S bytes.
void shared_broadcast(ShmBuffer& shm, Memory& memory, const Pieces& data, int root);

// Sends the input of outgoing[i] to rank i, and fills the output of incoming[i] from it. `longest`
// is the longest piece on any rank.
// Cost: 1 barrier a segment; 2 copies of all that moves.
void shared_alltoall(ShmBuffer& shm, Memory& memory, std::span<const Piece> outgoing,
                     std::span<const Piece> incoming, std::size_t longest);

}  // namespace hvd
