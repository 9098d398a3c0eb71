// The pipelined ring, which sends the fewest bytes that any algorithm can.
//
// Chunk i belongs to the ring's member i. To be reduced, a chunk sets out from its owner's
// successor and goes round, each member adding its own input, until it reaches the owner complete.
// To be gathered, it sets out from the owner. Allreduce is both laps, which a segment runs back to
// back while it is in cache. A device reads and writes the segments where the transport does, in
// pinned memory, so its copies and its reduction are one pass.
//
// Cost of a lap, for S bytes among n ranks: n - 1 steps, and S (n - 1) / n bytes from each rank.
#pragma once

#include <span>

#include "collectives/group/group.h"
#include "collectives/memory/pieces.h"
#include "reduce/reduce.h"

namespace hvd {

// `inputs` is the form of this member's. The ring has at least two members.
void ring_allreduce(Group& group, Memory& memory, const RingOrder& order,
                    std::span<const Pieces> chunks, const Reduction& reduction, Form inputs);

// Writes only this member's own chunk.
void ring_reducescatter(Group& group, Memory& memory, const RingOrder& order,
                        std::span<const Pieces> chunks, const Reduction& reduction);

// Reads only this member's own chunk, and writes only the others.
void ring_allgather(Group& group, Memory& memory, const RingOrder& order,
                    std::span<const Pieces> chunks);

}  // namespace hvd
