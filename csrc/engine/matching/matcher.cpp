#include "engine/matching/matcher.h"

#include <algorithm>
#include <utility>

namespace hvd {

std::vector<Match> Matcher::add(std::span<const Notice> notices) {
  std::vector<Match> matches;
  std::vector<const Notice*> joins;
  for (const Notice& notice : notices) {
    Reader in(notice.terms);
    Terms terms = Terms::read(in);
    if (terms.kind == Kind::kJoin) {
      // Left to the end, so that what a rank submitted before it joined counts.
      joins.push_back(&notice);
      join_.offers.assign(1, {std::move(terms), {}});
      continue;
    }
    const auto [position, is_new] = table_.try_emplace(std::string(notice.name));
    Entry& entry = position->second;
    if (is_new) entry = {++entries_, {position->first, {}, {}}};
    std::vector<Offer>& offers = entry.match.offers;
    if (offers.empty() || offers[0].terms != terms) {
      offers.push_back({std::move(terms), notice.ranks});
    } else {
      offers[0].ranks.add(notice.ranks);  // the usual case: the same terms, a round later
    }
    entry.match.submitters.add(notice.ranks);
    if (complete(entry.match))
      matches.push_back(std::move(table_.extract(position).mapped().match));
  }

  for (const Notice* notice : joins) {
    join_.name = notice->name;
    join_.submitters.add(notice->ranks);
    join_.last_to_join = notice->ranks.last();
  }
  if (!joins.empty()) take_completed_by_join(matches);
  if (join_.submitters.count() == size_) matches.push_back(std::exchange(join_, {}));
  return matches;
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
