// The right to use NCCL, which one thread of the process has at a time.
//
// NCCL's kernels wait for their peers, so overlapping process sets must launch in one order on all
// ranks, though each has a thread of its own. This is Skeen's total order: every member proposes a
// stamp above all that it has seen, the set takes the largest, and a rank begins the turn with the
// lowest stamp, unless a mere proposal is lower.
// One thread for all sets would order them too, but a slow set would then hold up host tensors. A
// turn lasts until its kernels end, so nothing within it waits behind another set's.
//
// Cost: two butterflies.
#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "collectives/group/group.h"

namespace hvd::nccl {

struct Stamp {
  std::uint64_t count, proposer;

  auto operator<=>(const Stamp&) const = default;
};

class Turn {
 public:
  Turn() = default;
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn();

  // Collective. Returns when the turn has begun, and it lasts as long as this object.
  void take(Group& group);

  // Calls `abort` on a thread of its own: within `turn` if that has begun, or else between two
  // others. It may wait for peers that have yet to abort, so nothing waits for it beyond a few
  // seconds. False if the turn had begun and it has not returned, so that kernels may still run.
  static bool end_with(std::unique_ptr<Turn> turn, std::function<void()> abort);

 private:
  void move_to(std::optional<Stamp> stamp);

  std::optional<Stamp> stamp_;
  bool has_begun_ = false;
};

}  // namespace hvd::nccl
