// What turns the life of a rank's requests into the events of a Chrome trace.
#pragma once

#include <chrono>
#include <cstdint>
#include <span>

#include "request/request.h"

namespace hvd {

// A moment by this rank's clock, in a trace's unit.
using Micros = std::int64_t;

inline Micros micros(Clock::duration time) {
  return std::chrono::duration_cast<std::chrono::microseconds>(time).count();
}

// When a global rank submitted a request.
struct Arrival {
  int rank;
  Micros time;
};

class Recorder {
 public:
  virtual ~Recorder() = default;

  virtual void round_opened(Micros now) = 0;
  // The other three may also get a request that was submitted before the recording began.
  virtual void submitted(const Request& request, Micros now) = 0;
  virtual void matched(const Request& request, std::span<const Arrival> arrivals) = 0;
  virtual void started(const Request& request, Micros now) = 0;
  virtual void finished(const Request& request, Micros now) = 0;
};

}  // namespace hvd
