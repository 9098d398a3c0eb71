// The arithmetic of small tensors. A round, doubling and folding all use it, so that a tensor gets
// the same bits whichever way it goes.
//
// Running sums are in the wide dtype, so a 16-bit float is rounded only at the end. The host sums a
// device's tensors too, since a launch for each step would take longer than the step.
#pragma once

#include <cstddef>

#include "collectives/memory/pieces.h"
#include "reduce/prefetch.h"
#include "reduce/reduce.h"

namespace hvd {

// Lengths are those of the tensors, not of their sums.
struct Sums {
  Reduction reduction;

  bool widen() const { return wide(reduction.dtype) != reduction.dtype; }
  std::size_t length(std::size_t bytes) const { return widen() ? 2 * bytes : bytes; }

  void begin(const std::byte* in, std::size_t bytes, std::byte* sum) const;
  // The lower block's comes first, since the order decides the sign of a zero.
  void merge(const std::byte* lower, const std::byte* upper, std::size_t bytes,
             std::byte* sum) const;
  void end(const std::byte* sum, std::size_t bytes, std::byte* out) const;
};

// Calls visit(piece, offset within `range`) with pieces that host code can touch. A device's pass
// through scratch: on their way in to be read, or out once written.
template <Access kAccess, class Visitor>
void for_each_on_host(Memory& memory, const Pieces& data, Range range, Visitor visit) {
  if (memory.is_host()) return data.for_each(range, visit);
  std::byte* staging = memory.scratch(0);
  for (std::size_t at = range.begin; at < range.end; at += memory.segment_bytes()) {
    const Range segment = Range{at, at + memory.segment_bytes()}.within(range.end);
    if (kAccess == Access::kRead) data.gather(memory, segment, staging);
    memory.finish();
    visit(Piece{staging, staging, segment.size()}, at - range.begin);
    if (kAccess == Access::kWrite) data.scatter(memory, segment, staging);
    memory.finish();
  }
}

}  // namespace hvd
