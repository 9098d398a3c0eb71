// The collectives, each of which picks its algorithms from the topology. All block, and every
// member must make the same calls in the same order, with its tensors in the same kind of memory.
#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "collectives/group/group.h"
#include "collectives/memory/pieces.h"
#include "reduce/reduce.h"

namespace hvd {

// Whether recursive doubling adds as the shared-memory buffer does, from the first rank to the
// last.
bool doubles_in_rank_order(const Group& group);

void allreduce(Group& group, Memory& memory, std::span<const Piece> tensors,
               const Reduction& reduction);

// There is a chunk for each rank. This one reads all of them and writes its own.
void reducescatter(Group& group, Memory& memory, const Chunks& chunks, const Reduction& reduction);

// There is a chunk for each rank. This one reads its own and writes all of them.
void allgather(Group& group, Memory& memory, const Chunks& chunks);

void broadcast(Group& group, Memory& memory, const Pieces& data, int root);

// Sends the input of outgoing[i] to rank i, and fills the output of incoming[i] from it. `longest`
// is the longest piece on any rank.
void alltoall(Group& group, Memory& memory, std::span<const Piece> outgoing,
              std::span<const Piece> incoming, std::size_t longest);

// The error of the first rank, by host, that has one, or nothing. Cost: one butterfly.
std::string first_error(Group& group, const std::string& own);

}  // namespace hvd
