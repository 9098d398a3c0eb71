// Allreduce by recursive doubling, for tensors so small that steps cost more than bytes.
//
// Cost: about log2(n) steps, each carrying all S bytes.
#pragma once

#include "collectives/group/group.h"
#include "collectives/memory/pieces.h"
#include "reduce/reduce.h"

namespace hvd {

void doubling_allreduce(Group& group, Memory& memory, const Pieces& data,
                        const Reduction& reduction);

}  // namespace hvd
