// The bits of recursive doubling for the bytes of a ring, for many small tensors at once.
//
// Each rank is sent every neighbour's share of the running sums, and makes all of the butterfly's
// merges for that share by itself. Each rail then does likewise among the hosts, and the results
// are gathered as a large tensor's are.
//
// Cost, for h hosts: 2 (h - 1) steps, and 2 S (h - 1) / h bytes from each host.
#pragma once

#include <cstddef>

#include "collectives/group/group.h"
#include "reduce/reduce.h"

namespace hvd {

// The length of `spare` for sums of this length.
std::size_t folding_spare_bytes(const Group& group, std::size_t bytes);

// Merges all ranks' `sums`, which are in the wide form. Both spans lie in the group's workspace.
void fold_sums(Group& group, const Reduction& reduction, ByteSpan sums, ByteSpan spare);

}  // namespace hvd
