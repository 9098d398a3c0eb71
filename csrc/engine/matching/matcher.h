// The table of requests that some members have submitted and others not yet. Every member feeds it
// the same announcements, and so draws the same matches from it in the same order: there is no
// coordinator.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "engine/matching/round.h"
#include "request/rank_set.h"
#include "request/task.h"

namespace hvd {

// A name that every member has submitted, or is excused from by having joined.
struct Match {
  std::string name;
  std::vector<Announcement> announcements;
  RankSet submitters;
  int last_to_join = 0;  // for a join
};

class Matcher {
 public:
  explicit Matcher(int size) : size_(size) {}

  // O(announcements), but for the round in which a rank joins, which also looks through the table.
  std::vector<Match> add(std::span<const EncodedAnnouncement> announcements);

  // Those that a request in the table still waits for; none for any other.
  std::vector<int> absent_from(const std::string& name) const;
  // The summonses in the table, each with the ranks that have issued it.
  const std::map<std::string, RankSet>& summonses() const { return summonses_; }

 private:
  struct Entry {
    std::uint64_t order = 0;
    Match match;
  };

  bool complete(const Match& match) const;
  void take_completed_by_join(std::vector<Match>& matches);

  int size_;
  std::unordered_map<std::string, Entry> table_;
  std::map<std::string, RankSet> summonses_;
  std::uint64_t entries_ = 0;
  Match join_;
};

}  // namespace hvd
