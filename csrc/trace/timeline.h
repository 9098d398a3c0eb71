// A Chrome trace of requests. Rank 0 writes it: either its own, in Horovod's form, or those of all
// ranks, which send it their events. Thread-safe.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "trace/recorder.h"
#include "trace/trace_file.h"

namespace hvd {

class Timeline {
 public:
  struct Options {
    bool marks_rounds = false;
    bool all_ranks = false;  // if so, every rank starts it
  };

  // That rank 0's clock showed `theirs` at some moment from `earliest` to `latest` by this rank's,
  // and probably at `likeliest`.
  struct Sighting {
    Clock::time_point theirs, earliest, likeliest, latest;
  };

  Timeline(int rank, std::string host) : rank_(rank), host_(std::move(host)) {}

  // Only rank 0 opens `path`. It may throw std::system_error, and then goes on as it was.
  void start(const std::string& path, Options options);
  // Other ranks' events may still come, until `close`.
  void stop();
  void close();

  // The events below are to be skipped when this is false, which costs next to nothing.
  bool recording() const { return recording_.load(std::memory_order_relaxed); }

  void round_opened();
  void submitted(const Request& request);
  // The times of `arrivals` count from `reference`.
  void matched(const Request& request, std::span<Arrival> arrivals, Clock::time_point reference);
  void started(const Request& request);
  void finished(const Request& request);

  void set_clock(const Sighting& sighting);

  // This rank's events for the timeline of all ranks. While it records, they come in batches.
  std::string take_events();
  // On rank 0: what that has given on any rank.
  void add_events(std::string events);

 private:
  template <class Event>
  void record(Event event);

  const int rank_;
  const std::string host_;
  std::mutex mutex_;
  std::atomic<bool> recording_ = false;
  Options options_;
  std::unique_ptr<TraceFile> file_;
  std::string events_;
  std::optional<Micros> lead_;  // of this rank's clock over rank 0's
  std::unique_ptr<Recorder> recorder_;
  Clock::time_point last_batch_{};
};

}  // namespace hvd
