// Whether this process has stopped computing, as when it sleeps or reads a file.
#pragma once

#include <chrono>
#include <ctime>
#include <utility>

#include "common/waiter.h"

namespace hvd {

class Idleness {
 public:
  // To be called every few milliseconds. True at the end of a period with next to no work in it.
  bool observe() {
    const Clock::time_point now = Clock::now();
    const Clock::duration period = now - since_;
    if (period < kPeriod) return false;
    since_ = now;
    const std::clock_t before = std::exchange(worked_, std::clock());
    const Seconds worked(static_cast<double>(worked_ - before) / CLOCKS_PER_SEC);
    // A longer period was not watched. A busy process has half a core even if it shares one.
    return period < 2 * kPeriod && worked < period / 4;
  }

 private:
  // Linux counts another core's work only at its scheduler's ticks, which come at least this often.
  static constexpr std::chrono::milliseconds kPeriod{10};

  Clock::time_point since_;
  std::clock_t worked_ = 0;
};

}  // namespace hvd
