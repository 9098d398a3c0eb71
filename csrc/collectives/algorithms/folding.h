// Allreduce of many small tensors, with the bits of recursive doubling and the traffic of a ring.
//
// Each rail is sent every neighbour's *term* of one share of the running sums, and makes all of the
// butterfly's merges for that share by itself. The rail's ranks then do likewise among the hosts,
// and the results are gathered as a large tensor's are.
//
// Cost, for h hosts: 2 (h - 1) steps, and 2 S (h - 1) / h bytes from each host, or 3 S (h - 1) / h
// of 16-bit floats. Unlike in a ring, each rank talks to all the others of its rail.
//
// Recursive halving has these bits too, but sends more than a ring unless h is a power of two.
#pragma once

#include "collectives/group/group.h"
#include "collectives/memory/pieces.h"
#include "reduce/reduce.h"

namespace hvd {

void folding_allreduce(Group& group, Memory& memory, const Pieces& data,
                       const Reduction& reduction);

}  // namespace hvd
