#include "collectives/group/routes.h"

#include <algorithm>
#include <bit>
#include <memory>

namespace hvd {
namespace {

// From one trial to the next. Fewer, and the slower route's turns add up; more, and a verdict that
// noise has decided stands for long.
constexpr std::uint64_t kCallsPerTrial = 128;

}  // namespace

void Routes::take_quicker(ShmBuffer& shm, Collective collective, std::size_t bytes,
                          const std::function<bool()>& direct,
                          const std::function<void()>& buffered) {
  Record& record = records_[{collective, std::bit_width(bytes)}];
  const std::uint64_t call = record.calls++ % kCallsPerTrial;
  const bool on_trial = call < record.trial.size();
  if (on_trial) shm.barrier();  // or the wait for a late rank would count
  const Clock::time_point start = on_trial ? Clock::now() : Clock::time_point();
  if (on_trial ? call < 2 : !record.direct) {
    buffered();
  } else if (direct()) {
    ++direct_transfers_;
  } else {
    refused_ = true;
    return buffered();
  }
  if (!on_trial) return;
  record.trial[call] = Seconds(Clock::now() - start).count() / static_cast<double>(bytes);
  if (call + 1 == record.trial.size()) record.direct = direct_has_won(shm, record);
}

// A route's time is the better of its two on the slowest rank. Cost: one barrier.
bool Routes::direct_has_won(ShmBuffer& shm, const Record& record) {
  using Times = decltype(record.trial);
  shm.next_step();
  const auto posted_by = [&](int rank) {
    return reinterpret_cast<Times*>(shm.host_slots().at(rank, shm.side()));
  };
  std::construct_at(posted_by(shm.rank()), record.trial);
  shm.barrier();
  Times slowest{};
  for (int rank = 0; rank < shm.size(); ++rank) {
    std::ranges::transform(slowest, *posted_by(rank), slowest.begin(), std::ranges::max);
  }
  return std::min(slowest[2], slowest[3]) < std::min(slowest[0], slowest[1]);
}

}  // namespace hvd
