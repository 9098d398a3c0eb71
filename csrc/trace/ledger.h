// Where one rank's time in collectives has gone, over some period. Ranks here are global.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "common/waiter.h"
#include "common/wire.h"

namespace hvd {

struct Cost {
  std::uint64_t calls = 0, bytes = 0;
  Clock::duration waiting{};  // of a caller that was blocked, until the others had come
  Clock::duration transfer{};

  Clock::duration time() const { return waiting + transfer; }
  void operator+=(const Cost& more);
};

using NamedCosts = std::vector<std::pair<std::string, Cost>>;

// Leaves the `count` that took the most time, in that order.
void keep_costliest(NamedCosts& costs, std::size_t count);

// The waits in one process set that were too long to be the matching itself.
struct Delays {
  Clock::duration sum{}, longest{};
};

// A process set's context id and its first member, since sets that share none may have one id.
using SetKey = std::pair<std::uint64_t, int>;

struct Ledger {
  std::string host;
  Clock::duration elapsed{};
  Cost total;
  std::uint64_t bus_bytes = 0;  // that the timed transfers put on this rank's link
  std::map<SetKey, Delays> sets;
  // This rank's waits by who came last, each divided among the members that could have waited.
  std::map<int, Clock::duration> blame;
  NamedCosts tensors;  // the costliest

  Bytes write() const;
  static Ledger read(ByteView bytes, int ranks);
};

}  // namespace hvd
