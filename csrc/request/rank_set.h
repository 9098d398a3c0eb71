// A set of ranks, as runs: "everyone" takes the same room at any size.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "collectives/group/pairing.h"
#include "common/wire.h"

namespace hvd {

class RankSet {
 public:
  RankSet() = default;
  explicit RankSet(Block block) : runs_{block} {}

  void add(const RankSet& other);
  // With `numbers[i]` for each i. They are a permutation. O(k log k) for k ranks, unless all.
  RankSet renumbered(std::span<const int> numbers) const;

  bool empty() const { return runs_.empty(); }
  int count() const;
  bool contains(int rank) const {
    return std::ranges::any_of(runs_,
                               [&](Block run) { return run.first <= rank && rank < run.end; });
  }
  std::vector<int> list() const;
  int last() const { return runs_.back().end - 1; }

  void write(Writer& out) const;
  static RankSet read(Reader& in, int size);

 private:
  std::vector<Block> runs_;  // ascending, and not touching
};

}  // namespace hvd
