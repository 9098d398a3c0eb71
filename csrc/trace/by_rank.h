// One rank's part of the timeline of all ranks: a process, with a lane for each request that is
// pending beside others. A request is written when it ends.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "trace/recorder.h"

namespace hvd {

class ByRank final : public Recorder {
 public:
  // Appends its events to `out`, timed by rank 0's clock, once its own `lead` over that is known.
  ByRank(std::string& out, const std::optional<Micros>& lead, int rank, const std::string& host);

  void round_opened(Micros now) override;
  void submitted(const Request& request, Micros now) override;
  void matched(const Request& request, std::span<const Arrival> arrivals) override;
  void started(const Request& request, Micros now) override;
  void finished(const Request& request, Micros now) override;

 private:
  struct Pending {
    int lane;
    Micros submitted;
    std::optional<Micros> started{};
    std::optional<int> last_rank{};  // to arrive
    Micros lateness = 0;             // of that rank, behind the one before it
  };

  std::string event(char phase, int lane, Micros time, const std::string& fields) const;

  std::string& out_;
  const std::optional<Micros>& lead_;
  int rank_;
  std::vector<Micros> lane_ends_;
  std::set<int> free_lanes_;
  std::unordered_map<const Request*, Pending> pending_;
};

}  // namespace hvd
