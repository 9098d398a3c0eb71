#include "collectives/algorithms/shared.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace hvd {
namespace {

void meet(Board& board, Memory& memory) {
  memory.finish();
  board.meet();
}

// Slot j of rank i's area carries i's input for chunk j.
void reduce_on_board(Board& board, Memory& memory, std::span<const Pieces> chunks,
                     const Reduction& reduction, Form result, bool gathers) {
  const int me = board.rank();
  const Areas& areas = memory.areas();
  const int owners = static_cast<int>(chunks.size());
  const std::size_t slot_bytes = areas.slot_bytes(owners);
  const auto slot = [&](int rank, int chunk) {
    if (!gathers && owners == board.size() && board.returning()) std::swap(rank, chunk);
    return areas.at(rank, board.side()) + (chunk * slot_bytes);
  };
  // Writing where it has just read, the owner already holds the cache lines.
  const auto sum_slot = [&](int chunk) { return slot((chunk + 1) % board.size(), chunk); };
  std::vector<Source> sources(board.size(), {nullptr, Form::kTensor});

  const std::size_t segments = segment_count(chunks, slot_bytes);
  for (std::size_t segment = 0; segment < segments; ++segment) {
    const auto range = [&](int chunk) { return chunks[chunk].segment(segment, slot_bytes); };
    board.turn();
    for (int chunk = 0; chunk < owners; ++chunk) {
      if (chunk != me) chunks[chunk].gather(memory, range(chunk), slot(me, chunk));
    }
    meet(board, memory);
    if (me < owners) {
      chunks[me].for_each(range(me), [&](Piece piece, std::size_t at) {
        for (int rank = 0; rank < board.size(); ++rank) sources[rank].data = slot(rank, me) + at;
        sources[me].data = piece.in;
        memory.reduce(reduction, sources,
                      {piece.out, result, gathers ? sum_slot(me) + at : nullptr},
                      piece.bytes / size_of(reduction.dtype));
      });
    }
    if (!gathers) continue;
    meet(board, memory);
    for (int chunk = 0; chunk < owners; ++chunk) {
      if (chunk != me) chunks[chunk].scatter(memory, range(chunk), sum_slot(chunk));
    }
  }
  memory.finish();
}

}  // namespace

void shared_allreduce(Board& board, Memory& memory, std::span<const Pieces> chunks,
                      const Reduction& reduction) {
  reduce_on_board(board, memory, chunks, reduction, Form::kTensor, true);
}

void shared_reducescatter(Board& board, Memory& memory, std::span<const Pieces> chunks,
                          const Reduction& reduction, Form result) {
  reduce_on_board(board, memory, chunks, reduction, result, false);
}

void shared_allgather(Board& board, Memory& memory, std::span<const Pieces> chunks) {
  const int me = board.rank();
  const Areas& areas = memory.areas();
  const int owners = static_cast<int>(chunks.size());
  const std::size_t segments = segment_count(chunks, areas.bytes);
  const auto area = [&](int owner) {
    return areas.at(board.returning() ? (owner + 1) % board.size() : owner, board.side());
  };
  for (std::size_t segment = 0; segment < segments; ++segment) {
    const auto range = [&](int chunk) { return chunks[chunk].segment(segment, areas.bytes); };
    board.turn();
    if (me < owners) {
      chunks[me].gather(memory, range(me), area(me));
      chunks[me].keep(memory, range(me));
    }
    meet(board, memory);
    for (int chunk = 0; chunk < owners; ++chunk) {
      if (chunk != me) chunks[chunk].scatter(memory, range(chunk), area(chunk));
    }
  }
  memory.finish();
}

void shared_broadcast(Board& board, Memory& memory, const Pieces& data, int root) {
  // The first segment and the last are copied by one side alone, so a short message is cut finer.
  // A device copies a whole area in less time than its barrier takes.
  constexpr std::size_t kStages = 8;
  constexpr std::size_t kWorthABarrier = std::size_t{16} << 10;
  const Areas& areas = memory.areas();
  const std::size_t least = memory.is_host() ? kWorthABarrier : areas.bytes;
  const std::size_t bytes =
      std::min(areas.bytes, std::max(least, round_up(data.size() / kStages, kCacheLine)));
  for (std::size_t segment = 0; segment < ceil_div(data.size(), bytes); ++segment) {
    const Range range = data.segment(segment, bytes);
    board.turn();
    if (board.rank() == root) data.gather(memory, range, areas.at(root, board.side()));
    meet(board, memory);
    if (board.rank() == root) {
      data.keep(memory, range);
    } else {
      data.scatter(memory, range, areas.at(root, board.side()));
    }
  }
  memory.finish();
}

void shared_alltoall(Board& board, Memory& memory, std::span<const Piece> outgoing,
                     std::span<const Piece> incoming, std::size_t longest) {
  const int me = board.rank();
  const Areas& areas = memory.areas();
  const std::size_t slot_bytes = areas.slot_bytes(board.size());
  const auto slot = [&](int from, int to) {
    if (board.returning()) std::swap(from, to);
    return areas.at(from, board.side()) + (to * slot_bytes);
  };
  for (std::size_t at = 0; at < longest; at += slot_bytes) {
    const auto segment = [&](Piece piece) {
      return piece.slice({std::min(at, piece.bytes), std::min(at + slot_bytes, piece.bytes)});
    };
    board.turn();
    for (int rank = 0; rank < board.size(); ++rank) {
      const Piece piece = segment(outgoing[rank]);
      if (rank != me) memory.copy(piece.in, piece.bytes, slot(me, rank));
    }
    meet(board, memory);
    for (int rank = 0; rank < board.size(); ++rank) {
      const Piece piece = segment(incoming[rank]);
      if (rank != me) memory.copy(slot(rank, me), piece.bytes, piece.out);
    }
  }
  memory.finish();
}

}  // namespace hvd
