// Adasum by vector halving and distance doubling, among a power of two of ranks.
//
// At distance d, two blocks of d ranks each hold one vector, spread over their members. Partners
// swap halves of their parts, the 2d ranks add up their dot products, and each merges the half that
// it kept. The merged parts are then gathered in the reverse order.
//
// Cost: 2 S (n - 1) / n bytes from each rank, log2(n)^2 / 2 small steps, and S / 2 of scratch.
// A device's tensor is merged in a copy on the host: only there are the dot products summed in an
// order that gives it the same bits as any other.
#pragma once

#include "collectives/group/group.h"
#include "collectives/memory/pieces.h"
#include "reduce/reduce.h"

namespace hvd {

void adasum_allreduce(Group& group, Memory& memory, const RingOrder& order, Piece tensor,
                      const Reduction& reduction);

}  // namespace hvd
