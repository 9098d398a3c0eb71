// Turns a long wait into a repeated warning that names the ranks at fault, and, if a shutdown time
// is set, into a failure. For the thread that is driving the engine.
//
// A report takes a question to every member, so only one rank asks. Each holds back for longer the
// higher it is, and starts counting anew when it is asked.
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
  StallWatch(Health& health, ContextId set, std::span<const int> members, int position,
             const std::atomic<Seconds>& timeout);

  // `request` is the one that has waited longest for its match. Throws Failure.
  void check_request(const Request& request, Seconds waited);

  // A caller is blocked, and the set has had no round for `quiet`.
  void check_deadlock(Seconds quiet);

  // A transfer has not moved for `waited`. A rank here is a position in the set.
  void check_transfer(Obstacle obstacle, Seconds waited);

 private:
  Alarms alarms() const;
  bool question_is_due(Seconds waited) const;
  bool warning_is_due(Seconds waited) const;
  void report(const Request& request, Seconds waited);
  void raise_alarm(const std::string& message, Seconds waited);

  Health& health_;
  ContextId set_;
  std::span<const int> members_;
  const std::atomic<Seconds>& timeout_;  // the set's own shutdown time
  Seconds deferral_;                     // to the lower members
  Clock::time_point last_alarm_{};
  Clock::time_point asked_{};
  std::optional<std::string> asked_about_;
};

}  // namespace hvd
