// What the ledgers of all ranks say together. It is the core's work, since the report at the end of
// a job is due when Python has gone.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "trace/ledger.h"

namespace hvd {

struct Report {
  struct Rank {
    std::string host;
    Cost cost;
    Clock::duration waited_for{};  // by the average other member
    double bus_bandwidth = 0;      // in bytes a second, or 0 if no transfer was timed
  };

  Clock::duration elapsed{};
  std::vector<Rank> ranks;
  std::vector<int> stragglers;
  NamedCosts tensors;  // each as it was on the rank where it took longest
  double bus_bandwidth = 0;

  // Linear in the ledgers, which are in rank order. No two ranks' clocks are ever compared.
  static Report of(std::span<const Ledger> ledgers);

  std::string text() const;
};

}  // namespace hvd
