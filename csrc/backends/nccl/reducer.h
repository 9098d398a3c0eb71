// Reductions over NCCL. Our kernels do all scaling, since NCCL's average multiplies by a 1 / n that
// is rounded to the dtype.
#pragma once

#include <cstddef>
#include <span>

#include "backends/nccl/connection.h"
#include "backends/nccl/fallback.h"
#include "backends/nccl/staging.h"

namespace hvd::nccl {

// Whether the result is the same in any order of the terms.
bool is_exact(const Reduction& reduction);

// All of these are collective, and leave their work in the stream.
class Reducer {
 public:
  // `topology` has the real hosts, whether or not they share memory.
  Reducer(Group& group, const Topology& topology, DeviceMemory& memory, Connection& connection);

  // Cost: a launch for each long tensor and each segment of the others, which are packed. Packing
  // or scaling is a pass over the data before it, and one after.
  void allreduce(std::span<const Piece> tensors, Reduction reduction);
  void reducescatter(const Chunks& chunks, const Reduction& reduction);

  // Waits for the stream, and frees what was packed.
  void finish();

 private:
  void allreduce_unpacked(Piece tensor, const Reduction& reduction, Arithmetic arithmetic);
  Reduction host_mean(const Reduction& adasum, double postscale) const;
  void adasum(Piece tensor, const Reduction& reduction);
  template <class Reduce>
  void in_segments(const Pieces& data, const Reduction& reduction, Reduce reduce);
  void pack(const Pieces& data, Range range, const Reduction& reduction, std::byte* to);
  void unpack(const Pieces& data, Range range, const Reduction& reduction, const std::byte* from);
  void scale_result(Piece result, const Reduction& reduction);

  Group& group_;
  const Topology& topology_;
  DeviceMemory& memory_;
  Connection& connection_;
  std::size_t segment_bytes_;
  Staging packed_, inbox_;
  Fallback fallback_;
};

}  // namespace hvd::nccl
