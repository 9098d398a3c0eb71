#include "common/waiter.h"

#include <algorithm>
#include <thread>

namespace hvd {

using namespace std::chrono_literals;

bool Backoff::pause(SpinPolicy spin_policy) {
  now_ = Clock::now();
  if (start_ == Clock::time_point{}) start_ = last_look_ = now_;
  if (waited() < spin_policy.spin) return false;
  if (waited() < spin_policy.yield) {
    std::this_thread::yield();
  } else {
    // Oversleeping adds at most a sixteenth to the wait, and a long wait costs 1% of a core.
    std::this_thread::sleep_for(std::min<Clock::duration>(waited() / 16, 1ms));
  }
  if (now_ - last_look_ < 1ms) return false;
  last_look_ = now_;
  return true;
}

}  // namespace hvd
