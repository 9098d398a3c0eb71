// For what NCCL cannot compute: it moves the bytes, and our kernels do the arithmetic.
//
// Each rank sends every share of its data to that share's *owner*, which combines the terms in rank
// order and sends the result back. Across hosts this is done within each host, and in between on
// each rail, so a host's link carries what it would for one rank.
//
// Cost: two launches on one host and four across several; a connection to each neighbour, and to
// each host.
#pragma once

#include <cstddef>
#include <span>

#include "backends/nccl/connection.h"
#include "backends/nccl/staging.h"

namespace hvd::nccl {

// All of these work in place, on partial results, and leave their work in the stream.
class Fallback {
 public:
  Fallback(const Topology& topology, DeviceMemory& memory, Connection& connection, Staging& inbox)
      : topology_(topology), memory_(memory), connection_(connection), inbox_(inbox) {}

  void allreduce(Piece data, const Reduction& reduction);
  void allreduce_within_host(Piece data, const Reduction& reduction);
  // From each host's first rank.
  void broadcast_within_host(Piece data);

 private:
  // Some ranks, this one among them. The first `owners` have a share each.
  struct Team {
    std::span<const int> ranks;
    std::size_t position, owners;

    Piece share(Piece data, std::size_t member) const;
  };

  Team host(std::size_t owners) const;
  void scatter(const Team& team, Piece data, const Reduction& reduction);
  void gather(const Team& team, Piece data);

  const Topology& topology_;
  DeviceMemory& memory_;
  Connection& connection_;
  Staging& inbox_;
};

}  // namespace hvd::nccl
