#include "engine/matching/matcher.h"

#include <algorithm>
#include <utility>

namespace hvd {

std::vector<Match> Matcher::add(std::span<const EncodedAnnouncement> announcements) {
  std::vector<Match> matches;
  std::vector<const EncodedAnnouncement*> joins;
  for (const EncodedAnnouncement& encoded : announcements) {
    Reader in(encoded.signature);
    Signature signature = Signature::read(in);
    if (signature.kind == Kind::kJoin) {
      // Left to the end, so that what a rank submitted before it joined counts.
      joins.push_back(&encoded);
      join_.announcements.assign(1, {std::move(signature), {}});
      continue;
    }
    const auto [position, is_new] = table_.try_emplace(std::string(encoded.name));
    Entry& entry = position->second;
    if (is_new) entry = {++entries_, {position->first, {}, {}}};
    if (signature.summons) summonses_[position->first].add(encoded.ranks);
    std::vector<Announcement>& known = entry.match.announcements;
    if (known.empty() || known[0].signature != signature) {
      known.push_back({std::move(signature), encoded.ranks});
    } else {
      known[0].ranks.add(encoded.ranks);  // the usual case: the same signature, a round later
    }
    entry.match.submitters.add(encoded.ranks);
    if (complete(entry.match))
      matches.push_back(std::move(table_.extract(position).mapped().match));
  }

  for (const EncodedAnnouncement* encoded : joins) {
    join_.name = encoded->name;
    join_.submitters.add(encoded->ranks);
    join_.last_to_join = encoded->ranks.last();
  }
  if (!joins.empty()) take_completed_by_join(matches);
  if (join_.submitters.count() == size_) matches.push_back(std::exchange(join_, {}));
  std::erase_if(summonses_, [&](const auto& summons) { return !table_.contains(summons.first); });
  return matches;
}

std::vector<int> Matcher::absent_from(const std::string& name) const {
  std::vector<int> absent;
  const auto entry = table_.find(name);
  for (int rank = 0; entry != table_.end() && rank < size_; ++rank) {
    if (!entry->second.match.submitters.contains(rank) && !join_.submitters.contains(rank)) {
      absent.push_back(rank);
    }
  }
  return absent;
}

bool Matcher::complete(const Match& match) const {
  if (join_.submitters.empty()) return match.submitters.count() == size_;
  RankSet present = match.submitters;
  present.add(join_.submitters);
  return present.count() == size_;
}

void Matcher::take_completed_by_join(std::vector<Match>& matches) {
  std::vector<Entry> completed;
  for (auto position = table_.begin(); position != table_.end();) {
    const auto current = position++;
    if (complete(current->second.match)) {
      completed.push_back(std::move(table_.extract(current).mapped()));
    }
  }
  std::ranges::sort(completed, {}, &Entry::order);
  for (Entry& entry : completed) matches.push_back(std::move(entry.match));
}

}  // namespace hvd
