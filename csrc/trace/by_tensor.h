// Horovod's timeline: rank 0's requests, with a row for each name and a tick for each rank.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <unordered_map>

#include "trace/recorder.h"
#include "trace/trace_file.h"

namespace hvd {

class ByTensor final : public Recorder {
 public:
  ByTensor(TraceFile& file, Micros now);

  void round_opened(Micros now) override;
  void submitted(const Request& request, Micros now) override;
  void matched(const Request& request, std::span<const Arrival> arrivals) override;
  void started(const Request& request, Micros now) override;
  void finished(const Request& request, Micros now) override;

 private:
  struct Row {
    std::int64_t pid;
    Micros free_since;  // the end of its last request
  };

  struct Pending {
    Row row;
    Micros submitted;
    std::size_t time_offset;  // where the file has that
    bool has_started = false;
  };

  std::string event(char phase, const Row& row, Micros time, const std::string& fields) const;

  TraceFile& file_;
  Micros start_;
  std::int64_t last_pid_ = 0;
  std::unordered_map<std::string, Row> rows_;  // of the names that may recur
  std::unordered_map<const Request*, Pending> pending_;
};

}  // namespace hvd
