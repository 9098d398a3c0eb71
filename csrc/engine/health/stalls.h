// Turns a long wait into a repeated warning that names the ranks at fault, and, if a shutdown time
// is set, into a failure. For the thread that is driving the engine.
#pragma once

#include <atomic>
#include <optional>
#include <span>
#include <string>

#include "engine/health/health.h"
#include "request/request.h"

namespace hvd {

class StallWatch {
 public:
  StallWatch(Health& health, ContextId set, std::span<const int> members)
      : health_(health), set_(set), members_(members) {}

  // `request` is the one that has waited longest for its match. Throws Failure.
  void check_request(const Request& request, Seconds waited);

  // A caller is blocked, and the set has had no round for `quiet`.
  void check_deadlock(Seconds quiet);

  // Whether a report is coming from here, so that a higher rank can spare its own. For any thread.
  bool will_report() const;

  // A transfer has not moved for `waited`, for want of the member at position `peer`.
  void check_transfer(int peer, Seconds waited);

 private:
  bool warning_is_due(Seconds waited) const;
  void report(const Request& request, Seconds waited);
  void raise_alarm(const std::string& message, Seconds waited, bool warns);

  Health& health_;
  ContextId set_;
  std::span<const int> members_;
  Clock::time_point last_alarm_{};
  Clock::time_point asked_{};
  std::atomic<Clock::time_point> last_seen_stalling_{};
  std::optional<std::string> asked_about_;
};

}  // namespace hvd
