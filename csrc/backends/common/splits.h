#pragma once

#include <cstddef>

#include "collectives/group/group.h"
#include "request/task.h"

namespace hvd {

// Fills in an alltoall's `splits` and `received_splits`, and returns the longest on any rank.
// Cost: if any rank gave splits, one alltoall of 16 bytes a peer.
std::size_t settle_splits(Group& group, const Task& task);

}  // namespace hvd
