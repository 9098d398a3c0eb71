// Allreduce by recursive doubling, for tensors so small that steps cost more than bytes.
// Partial sums travel in the wide dtype, so a 16-bit float is rounded only at the end. The host
// sums a device's tensors too, since a launch for each step would take longer than the step.
//
// Cost: about log2(n) steps, each carrying all S bytes. Tensors that are not small together are
// folded instead, to the same bits.
#pragma once

#include <cstddef>
#include <span>

#include "collectives/group/group.h"
#include "collectives/memory/pieces.h"
#include "reduce/reduce.h"

namespace hvd {

// The arithmetic for one tensor, whose running sum lies in a butterfly's state. The engine's
// matching round uses it too, so that a tensor gets the same bits whichever way it goes.
struct RunningSum {
  Reduction reduction;
  Piece tensor;

  std::size_t count() const { return tensor.bytes / size_of(reduction.dtype); }
  bool widens() const { return wide(reduction.dtype) != reduction.dtype; }
  std::size_t bytes() const {
    return widens() ? count() * size_of(wide(reduction.dtype)) : tensor.bytes;
  }

  void begin(std::byte* sum) const;
  void merge(std::byte* sum, const std::byte* other, bool other_is_lower) const;
  void end(const std::byte* sum) const;
};

void doubling_allreduce(Group& group, Memory& memory, std::span<const Piece> tensors,
                        const Reduction& reduction);

}  // namespace hvd
