#include "request/rank_set.h"

#include <iterator>

namespace hvd {

void RankSet::add(const RankSet& other) {
  std::vector<Block> all;
  std::ranges::merge(runs_, other.runs_, std::back_inserter(all), {}, &Block::first, &Block::first);
  runs_.clear();
  for (const Block run : all) {
    if (runs_.empty() || runs_.back().end < run.first) runs_.push_back(run);
    runs_.back().end = std::max(runs_.back().end, run.end);
  }
}

RankSet RankSet::renumbered(std::span<const int> numbers) const {
  if (count() == std::ssize(numbers)) return *this;
  std::vector<int> ranks = list();
  for (int& rank : ranks) rank = numbers[rank];
  std::ranges::sort(ranks);
  RankSet set;
  for (const int rank : ranks) {
    if (set.empty() || set.runs_.back().end < rank) set.runs_.push_back({rank, rank});
    ++set.runs_.back().end;
  }
  return set;
}

int RankSet::count() const {
  int total = 0;
  for (const Block run : runs_) total += run.end - run.first;
  return total;
}

std::vector<int> RankSet::list() const {
  std::vector<int> ranks;
  for (const Block run : runs_) {
    for (int rank = run.first; rank < run.end; ++rank) ranks.push_back(rank);
  }
  return ranks;
}

void RankSet::write(Writer& out) const {
  out.number(runs_.size());
  for (const Block run : runs_) {
    out.number(run.first);
    out.number(run.end);
  }
}

RankSet RankSet::read(Reader& in, int size) {
  RankSet set;
  set.runs_.resize(in.count());
  Reader::expect(!set.runs_.empty());
  int previous_end = -1;
  for (Block& run : set.runs_) {
    run.first = in.index(size);
    run.end = in.index(size);
    Reader::expect(previous_end < run.first && run.first < run.end);
    previous_end = run.end;
  }
  return set;
}

}  // namespace hvd
