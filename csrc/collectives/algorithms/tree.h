// Pipelined broadcast: each rank forwards one segment while it receives the next.
//
// Cost, for m segments among n ranks: m + n - 2 segment times down a chain, or m log2(n) down a
// binomial tree, whichever is less. Down the chain no rank sends more than S bytes.
#pragma once

#include "collectives/group/group.h"
#include "collectives/memory/pieces.h"

namespace hvd {

// `root` is a position in the ring order. It reads its inputs, and the others write their outputs.
void tree_broadcast(Group& group, Memory& memory, const RingOrder& order, const Pieces& data,
                    int root);

}  // namespace hvd
