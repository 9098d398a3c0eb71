#include "collectives/algorithms/shared.h"

#include <algorithm>
#include <cstdint>
#include <utility>

namespace hvd {
namespace {

std::uint64_t arrive(ShmBuffer& shm, Memory& memory) {
  memory.finish();
  return shm.arrive();
}

void barrier(ShmBuffer& shm, Memory& memory) { shm.await_all(arrive(shm, memory)); }

// Visits the first `count` ranks but this one, from the next on. If all began with rank 0, its GPU
// would serve them all at once.
template <class Visitor>
void for_each_other(const ShmBuffer& shm, int count, Visitor visit) {
  for (int rank = shm.rank() + 1; rank < count; ++rank) visit(rank);
  for (int rank = 0; rank < std::min(shm.rank(), count); ++rank) visit(rank);
}

// Cell j of rank i's slot carries i's input for chunk j.
void reduce_in_slots(ShmBuffer& shm, Memory& memory, std::span<const Pieces> chunks,
                     const Reduction& reduction, Form result, bool gathers) {
  const int me = shm.rank();
  const Slots& slots = memory.slots();
  const int owners = static_cast<int>(chunks.size());
  const std::size_t cell_bytes = slots.cell_bytes(owners);
  const auto cell = [&](int rank, int chunk) {
    if (!gathers && owners == shm.size() && shm.returning()) std::swap(rank, chunk);
    return slots.at(rank, shm.side()) + (chunk * cell_bytes);
  };
  // Writing where it has just read, the owner already holds the cache lines.
  const auto sum_cell = [&](int chunk) { return cell((chunk + 1) % shm.size(), chunk); };
  PerRank<Source> sources(shm.size(), {nullptr, Form::kTensor});

  const std::size_t segments = segment_count(chunks, cell_bytes);
  for (std::size_t segment = 0; segment < segments; ++segment) {
    const auto range = [&](int chunk) { return chunks[chunk].segment(segment, cell_bytes); };
    shm.next_step();
    for_each_other(shm, owners,
                   [&](int chunk) { chunks[chunk].gather(memory, range(chunk), cell(me, chunk)); });
    barrier(shm, memory);
    if (me < owners) {
      chunks[me].for_each(range(me), [&](Piece piece, std::size_t at) {
        for (int rank = 0; rank < shm.size(); ++rank) sources[rank].data = cell(rank, me) + at;
        sources[me].data = piece.in;
        memory.reduce(reduction, sources,
                      {piece.out, result, gathers ? sum_cell(me) + at : nullptr},
                      piece.bytes / size_of(reduction.dtype));
      });
    }
    if (!gathers) continue;
    barrier(shm, memory);
    for_each_other(shm, owners, [&](int chunk) {
      chunks[chunk].scatter(memory, range(chunk), sum_cell(chunk));
    });
  }
  memory.finish();
}

}  // namespace

void shared_allreduce(ShmBuffer& shm, Memory& memory, std::span<const Pieces> chunks,
                      const Reduction& reduction) {
  reduce_in_slots(shm, memory, chunks, reduction, Form::kTensor, true);
}

void shared_reducescatter(ShmBuffer& shm, Memory& memory, std::span<const Pieces> chunks,
                          const Reduction& reduction, Form result) {
  reduce_in_slots(shm, memory, chunks, reduction, result, false);
}

void shared_allgather(ShmBuffer& shm, Memory& memory, std::span<const Pieces> chunks) {
  const int me = shm.rank();
  const Slots& slots = memory.slots();
  const int owners = static_cast<int>(chunks.size());
  const std::size_t segments = segment_count(chunks, slots.bytes);
  std::size_t whole = 0;
  for (const Pieces& chunk : chunks) whole += chunk.size();
  const auto slot = [&](int owner) {
    return slots.at(shm.returning() ? (owner + 1) % shm.size() : owner, shm.side());
  };
  for (std::size_t segment = 0; segment < segments; ++segment) {
    const auto range = [&](int chunk) { return chunks[chunk].segment(segment, slots.bytes); };
    shm.next_step();
    if (me < owners) chunks[me].gather(memory, range(me), slot(me));
    const auto posted = arrive(shm, memory);
    if (me < owners) chunks[me].keep(memory, range(me), whole);
    shm.await_all(posted);
    for_each_other(shm, owners, [&](int chunk) {
      chunks[chunk].scatter(memory, range(chunk), slot(chunk), whole);
    });
  }
  memory.finish();
}

void shared_broadcast(ShmBuffer& shm, Memory& memory, const Pieces& data, int root) {
  // The first part and the last are copied by one side alone, so a slot is posted in parts. Shorter
  // ones would cost more in arrivals than they overlap. A device copies a whole slot in less time
  // than it takes to wait for the copy.
  constexpr std::size_t kShortPart = std::size_t{16} << 10;
  const Slots& slots = memory.slots();
  const std::size_t part_bytes = !memory.is_host()           ? slots.bytes
                                 : data.size() > slots.bytes ? 2 * kShortPart
                                                             : kShortPart;
  for (std::size_t index = 0; index < ceil_div(data.size(), slots.bytes); ++index) {
    const Range segment = data.segment(index, slots.bytes);
    shm.next_step();
    std::byte* slot = slots.at(root, shm.side());
    std::uint64_t begun = 0;
    for (std::size_t at = 0; at < segment.size(); at += part_bytes) {
      const Range part =
          Range{segment.begin + at, segment.begin + at + part_bytes}.within(segment.end);
      if (shm.rank() == root) data.gather(memory, part, slot + at);
      const auto posted = arrive(shm, memory);
      if (at == 0) begun = posted;
      if (shm.rank() == root) continue;
      shm.await(root, posted);
      data.scatter(memory, part, slot + at, data.size());
    }
    if (shm.rank() == root) data.keep(memory, segment);
    shm.await_all(begun);  // so that nobody gets two steps ahead
  }
  memory.finish();
}

void shared_alltoall(ShmBuffer& shm, Memory& memory, std::span<const Piece> outgoing,
                     std::span<const Piece> incoming, std::size_t longest) {
  const int me = shm.rank();
  const Slots& slots = memory.slots();
  const std::size_t cell_bytes = slots.cell_bytes(shm.size());
  const std::size_t whole = total_bytes(incoming);
  const auto cell = [&](int from, int to) {
    if (shm.returning()) std::swap(from, to);
    return slots.at(from, shm.side()) + (to * cell_bytes);
  };
  for (std::size_t at = 0; at < longest; at += cell_bytes) {
    const auto segment = [&](Piece piece) {
      return piece.slice(Range{at, at + cell_bytes}.within(piece.bytes));
    };
    shm.next_step();
    for_each_other(shm, shm.size(), [&](int rank) {
      const Piece piece = segment(outgoing[rank]);
      memory.copy(piece.in, piece.bytes, cell(me, rank));
    });
    const auto posted = arrive(shm, memory);
    if (at == 0) Piece{outgoing[me].in, incoming[me].out, outgoing[me].bytes}.keep(memory, whole);
    shm.await_all(posted);
    for_each_other(shm, shm.size(), [&](int rank) {
      const Piece piece = segment(incoming[rank]);
      memory.deliver(cell(rank, me), piece.bytes, piece.out, whole);
    });
  }
  memory.finish();
}

}  // namespace hvd
