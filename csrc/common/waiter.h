// Waiting on another rank without starving it: ranks often fill every core.
#pragma once

#include <chrono>
#include <string_view>
#include <variant>

namespace hvd {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// How far into a wait the thread spins, and how far it yields. After that it sleeps. Spinning
// answers soonest but holds a core, yielding lends it to another rank, and sleeping costs no CPU.
struct SpinPolicy {
  Clock::duration spin;
  Clock::duration yield;
};

// The pauses between the polls of one wait.
class Backoff {
 public:
  // Returns true about once a millisecond, which is the moment to look for trouble.
  bool pause(SpinPolicy spin_policy);
  Clock::duration waited() const { return now_ - start_; }

 private:
  Clock::time_point start_{}, now_{}, last_look_{};
};

// What keeps a wait from ending: a rank, or else something in words that follow "waiting for".
using Obstacle = std::variant<int, std::string_view>;

// What an algorithm waits through. Its owner decides how patiently, and when to give up.
class Waiter {
 public:
  virtual ~Waiter() = default;

  // Polls `ready` until it holds. `cause` makes an Obstacle, and may change meanwhile.
  template <class Ready, class Cause>
  void until(const Ready& ready, const Cause& cause) {
    if (++waits_ % kWaitsPerPulse == 0) keep_responsive();
    for (Backoff backoff; !ready();) {
      if (backoff.pause(spin_policy())) look_for_trouble(cause, backoff.waited());
    }
  }

 protected:
  virtual SpinPolicy spin_policy() const = 0;
  // Ends the wait by throwing.
  virtual void look_for_trouble(Obstacle obstacle, Clock::duration waited) = 0;
  // Likewise, for a long transfer in which no single wait is long.
  virtual void keep_responsive() = 0;

 private:
  static constexpr unsigned kWaitsPerPulse = 16;  // so that short transfers seldom read the clock
  unsigned waits_ = 0;
};

}  // namespace hvd
