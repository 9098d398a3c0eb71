// A Chrome trace of one rank's requests, in Horovod's vocabulary. The file is a whole JSON array
// after every event, so it loads while the job runs and however the job ends.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>

#include "request/request.h"

namespace hvd {

class Timeline {
 public:
  ~Timeline() { stop(); }

  // Throws std::system_error, and then goes on with the file that it had.
  void start(const std::string& path, bool marks_rounds);
  void stop();

  // The events below are to be skipped when this is false, which costs next to nothing.
  bool recording() const { return recording_.load(std::memory_order_relaxed); }

  void round_opened();
  void submitted(const Request& request);
  void announced(const Request& request, std::span<const int> ranks);
  void started(const Request& request);
  void finished(const Request& request);

 private:
  struct Row {
    std::uint64_t pid;
    int depth;  // of open spans
  };

  std::string event(char phase, std::uint64_t pid, std::string_view rest) const;
  void append(const std::string& events);

  std::mutex mutex_;
  std::atomic<bool> recording_ = false;
  bool marks_rounds_ = false;
  std::string path_;
  int file_ = -1;
  std::size_t length_ = 0;  // up to the closing bracket
  Clock::time_point start_;
  std::uint64_t last_pid_ = 0;
  std::unordered_map<std::string, std::uint64_t> pids_;  // of names, which recur
  std::unordered_map<const Request*, Row> rows_;         // of requests in flight
};

}  // namespace hvd
