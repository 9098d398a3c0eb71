// Times one set's transfers. Reading the clock twice would slow the shortest by a twentieth, so in
// a run of those, all of one size, each reading stands for the next few.
#pragma once

#include <chrono>
#include <cstddef>

#include "common/waiter.h"

namespace hvd {

class Stopwatch {
 public:
  template <class Transfer>
  Clock::duration time(std::size_t bytes, Transfer transfer) {
    if (bytes == bytes_ && reading_ < kShort && ++repeats_ < kMostRepeats) {
      transfer();
      return reading_;
    }
    const Clock::time_point start = Clock::now();
    transfer();
    bytes_ = bytes;
    repeats_ = 0;
    return reading_ = Clock::now() - start;
  }

 private:
  // With less of either, short transfers pay for the clock; with more, a stray reading lasts.
  static constexpr Clock::duration kShort = std::chrono::microseconds(20);
  static constexpr int kMostRepeats = 16;

  std::size_t bytes_ = 0;
  Clock::duration reading_ = kShort;
  int repeats_ = 0;
};

}  // namespace hvd
