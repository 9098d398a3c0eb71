#include "engine/matching/roll_call.h"

#include <cstdint>
#include <vector>

namespace hvd {
namespace {

// Its rank, its clock at `meeting`, and each request's age in microseconds plus 1, or 0 if the
// member has joined.
Bytes answer(int rank, std::span<const RequestPtr> matched, Clock::time_point meeting) {
  Bytes bytes;
  Writer out(bytes);
  out.number(rank);
  out.number(meeting.time_since_epoch().count());
  for (const RequestPtr& request : matched) {
    out.number(request->for_joined_rank ? 0 : micros(meeting - request->submitted) + 1);
  }
  return bytes;
}

}  // namespace

void call_roll(Group& group, std::span<const RequestPtr> matched, Timeline& timeline) {
  if (matched.empty()) return;
  const Clock::time_point before = Clock::now();
  group.barrier();
  const Clock::time_point meeting = Clock::now();
  Bytes answers = answer(group.members()[group.rank()], matched, meeting);
  group.merge(answers, [](Bytes& state, Block own, ByteView other, Block others) {
    state.insert(own.first < others.first ? state.end() : state.begin(), other.begin(),
                 other.end());
  });
  const Clock::time_point after = Clock::now();
  if (!timeline.recording()) return;

  std::vector<std::vector<Arrival>> arrivals(matched.size());
  for (Reader in(answers); !in.empty();) {
    const int rank = in.index(INT32_MAX);
    const Clock::time_point theirs{Clock::duration(in.number())};
    if (rank == 0) timeline.set_clock({theirs, before, meeting, after});
    for (std::vector<Arrival>& of_request : arrivals) {
      const auto age = static_cast<Micros>(in.number());
      if (age > 0) of_request.push_back({rank, 1 - age});
    }
  }
  for (std::size_t i = 0; i < matched.size(); ++i) {
    timeline.matched(*matched[i], arrivals[i], meeting);
  }
}

}  // namespace hvd
