#include "trace/by_rank.h"

#include <algorithm>
#include <functional>

#include "trace/events.h"

namespace hvd {

using chrome::field;

// Perfetto keeps process 0 and thread 0 for the kernel, so both are counted from 1.
ByRank::ByRank(std::string& out, const std::optional<Micros>& lead, int rank,
               const std::string& host)
    : out_(out), lead_(lead), rank_(rank) {
  out_ += chrome::process(rank + 1,
                          field("name", "rank " + std::to_string(rank) + " on " + escaped(host)));
}

void ByRank::round_opened(Micros now) {
  if (lead_) out_ += event('i', 0, now - *lead_, field("name", "CYCLE_START") + field("s", "p"));
}

void ByRank::submitted(const Request& request, Micros now) {
  if (free_lanes_.empty()) {
    free_lanes_.insert(static_cast<int>(lane_ends_.size()));
    lane_ends_.push_back(0);
  }
  pending_[&request] = {free_lanes_.extract(free_lanes_.begin()).value(), now};
}

void ByRank::matched(const Request& request, std::span<const Arrival> arrivals) {
  const auto found = pending_.find(&request);
  if (found == pending_.end() || arrivals.size() < 2) return;
  std::vector<Arrival> last(arrivals.begin(), arrivals.end());
  std::ranges::partial_sort(last, last.begin() + 2, std::greater(), &Arrival::time);
  found->second.last_rank = last[0].rank;
  found->second.lateness = last[0].time - last[1].time;
}

void ByRank::started(const Request& request, Micros now) {
  if (const auto found = pending_.find(&request); found != pending_.end()) {
    found->second.started = now;
  }
}

void ByRank::finished(const Request& request, Micros now) {
  const auto found = pending_.extract(&request);
  if (found.empty()) return;
  const Pending& pending = found.mapped();
  free_lanes_.insert(pending.lane);
  if (!lead_) return;
  // The lead is corrected now and then, and a viewer drops spans that overlap.
  const Micros begin = std::max(pending.submitted - *lead_, lane_ends_[pending.lane]);
  const Micros end = lane_ends_[pending.lane] = std::max(now - *lead_, begin);
  const Micros match = std::clamp(pending.started.value_or(now) - *lead_, begin, end);

  const auto span = [&](const std::string& name, Micros from, Micros to, const std::string& more) {
    out_ += event('X', pending.lane, from, field("name", name) + field("dur", to - from) + more);
  };
  std::string facts = chrome::layout_fields(request.signature);
  if (pending.last_rank) {
    facts += field("last_rank", *pending.last_rank) + field("late_by_us", pending.lateness);
  }
  span(label(request), begin, end, chrome::arguments(facts));
  const bool waited_for_one = pending.last_rank && pending.last_rank != rank_;
  span(waited_for_one ? "waiting for rank " + std::to_string(*pending.last_rank) : "matching",
       begin, match, "");
  if (pending.started) span("transfer", match, end, "");
  if (pending.last_rank == rank_) {
    out_ += event('i', pending.lane, begin, field("name", "last to arrive") + field("s", "t"));
  }
}

std::string ByRank::event(char phase, int lane, Micros time, const std::string& fields) const {
  return chrome::event(phase, rank_ + 1, field("tid", lane + 1) + field("ts", time) + fields);
}

}  // namespace hvd
