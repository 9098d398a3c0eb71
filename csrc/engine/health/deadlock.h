// Notices that every rank is blocked, long before the stall time. One for each process.
//
// If all are blocked then so is the lowest, so only that rank asks: O(n) messages, and none more
// until a rank that was busy has answered.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <string>

#include "common/waiter.h"
#include "engine/health/control.h"

namespace hvd {

class DeadlockWatch {
 public:
  // Call several times a second while a caller is blocked; its set has had no round for `quiet`.
  // Returns a report, once for each deadlock.
  std::optional<std::string> check(Control& control, int rank, Seconds quiet);

  // This rank's own part of the evidence.
  bool blocked() const;

 private:
  std::atomic<Clock::time_point> last_blocked_{};
  std::mutex mutex_;
  std::optional<Clock::time_point> asked_;
  bool reported_ = false;
};

}  // namespace hvd
