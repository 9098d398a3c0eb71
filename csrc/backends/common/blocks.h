// Which part of an operand belongs to which rank.
#pragma once

#include <cstddef>

#include "collectives/group/group.h"
#include "collectives/memory/pieces.h"
#include "request/task.h"

namespace hvd {

// Where each rank's rows go in an allgather's output. This rank's block has the input too.
PerRank<Piece> gathered_blocks(const Group& group, const Task& task, std::size_t index);

// Adds each rank's rows of a reducescatter's input to its chunk. This rank's have the output too.
void append_scattered(const Group& group, const Request& request, std::size_t index,
                      Chunks& chunks);

// An alltoall's, once its splits are settled.
PerRank<Piece> outgoing_blocks(const Request& request);
PerRank<Piece> incoming_blocks(const Request& request);

}  // namespace hvd
