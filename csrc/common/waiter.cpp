#include "common/waiter.h"

#include <algorithm>
#include <thread>

namespace hvd {

using namespace std::chrono_literals;

bool Backoff::pause(Patience patience) {
  now_ = Clock::now();
  if (start_ == Clock::time_point{}) start_ = last_look_ = now_;
  if (waited() < patience.spin) return false;
  if (waited() < patience.yield) {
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
