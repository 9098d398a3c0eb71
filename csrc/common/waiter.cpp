#include "common/waiter.h"

#include <algorithm>
#include <thread>

namespace hvd {
namespace {

using namespace std::chrono_literals;

// Whether this thread shares its core with a busy process, such as a data loader. A yield gives
// that a whole time slice, and ranks in lock step then take a slice for each segment. A sleeper
// gets the core back as it wakes.
class Rivalry {
 public:
  bool lasts(Clock::time_point now) const { return now < until_; }

  // One long yield may have gone to a rank that was computing. Each that follows doubles the time
  // until the next try.
  void note_yield(Clock::time_point start, Clock::time_point end) {
    if (end - start < kSlice) return;
    period_ = start - until_ < kLongestGap ? std::min(2 * period_, kLongestPeriod) : kSlice;
    until_ = end + period_;
  }

 private:
  static constexpr Clock::duration kSlice = 1ms;  // a rank in a transfer hands the core back sooner
  static constexpr Clock::duration kLongestGap = 10ms, kLongestPeriod = 256ms;

  Clock::time_point until_{};
  Clock::duration period_ = kSlice;
};

// The shortest sleep takes about 60 us. Ranks that spin for less would take turns at sleeping.
constexpr int kSpinsAmongRivals = 5;

}  // namespace

bool Backoff::pause(SpinPolicy spin_policy) {
  thread_local Rivalry rivalry;
  now_ = Clock::now();
  if (start_ == Clock::time_point{}) start_ = last_look_ = now_;
  if (waited() < spin_policy.spin) return false;
  if (rivalry.lasts(now_))
    spin_policy = {.spin = kSpinsAmongRivals * spin_policy.spin, .yield = {}};
  if (waited() < spin_policy.spin) return false;
  if (waited() < spin_policy.yield) {
    const Clock::time_point before = now_;
    std::this_thread::yield();
    now_ = Clock::now();
    rivalry.note_yield(before, now_);
  } else {
    // Oversleeping adds at most a sixteenth to the wait, and a long wait costs 1% of a core.
    std::this_thread::sleep_for(std::min<Clock::duration>(waited() / 16, 1ms));
    now_ = Clock::now();
  }
  if (now_ - last_look_ < 1ms) return false;
  last_look_ = now_;
  return true;
}

}  // namespace hvd
