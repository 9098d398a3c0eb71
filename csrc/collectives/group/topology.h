// Which ranks share a host.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace hvd {

// Some ranks in the order that an algorithm visits them.
struct RingOrder {
  std::vector<int> ranks;
  int position = -1;  // of this rank, if it is among them

  int size() const { return static_cast<int>(ranks.size()); }
  // The position `steps` further round the ring; they may be negative.
  int around(int steps) const { return (((position + steps) % size()) + size()) % size(); }
};

struct Topology {
  // `labels` has an entry for each rank, equal for those on one host.
  Topology(std::span<const int> labels, int own_rank);

  int size() const { return static_cast<int>(host_of.size()); }
  bool one_host() const { return hosts.size() == 1; }
  int host() const { return host_of[rank]; }
  int local_rank() const { return local_rank_of[rank]; }
  const std::vector<int>& neighbours() const { return hosts[host()]; }  // this rank included

  int rank;
  std::vector<std::vector<int>> hosts;  // each host's ranks
  std::vector<int> host_of, local_rank_of;

  // A *rail* is the ranks of one local rank. Traffic between hosts is spread over as many rails as
  // the smallest host has ranks; a larger host's other ranks only take part within it.
  std::size_t rails;
  RingOrder rail;

  RingOrder by_host;          // all ranks, such that a ring enters each host once
  std::vector<int> place_of;  // each rank's position in that order
};

}  // namespace hvd
