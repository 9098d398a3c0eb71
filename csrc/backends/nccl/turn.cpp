#include "backends/nccl/turn.h"

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <mutex>
#include <random>
#include <set>
#include <span>
#include <system_error>
#include <thread>
#include <utility>

#include "common/wire.h"

namespace hvd::nccl {
namespace {

using namespace std::chrono_literals;

// An abort frees memory and joins threads. Less, and an exiting process would cut into that.
constexpr auto kLongestAbort = 5s;

struct Schedule {
  std::mutex mutex;
  std::condition_variable changed;
  const std::uint64_t proposer =
      (std::uint64_t{std::random_device()()} << 32) | std::random_device()();
  std::uint64_t count = 0;  // the highest so far
  std::set<Stamp> waiting;
  bool is_taken = false;
  int aborts = 0;  // that have not returned
  std::optional<Clock::time_point> aborting_since;
};

// One for all worlds, since an abort may outlast its own. Never destroyed, for the same reason.
Schedule& schedule() {
  static auto* const instance = new Schedule;
  return *instance;
}

Stamp largest(Group& group, Stamp own) {
  const auto stamp_in = [](ByteView bytes) {
    Stamp stamp{};
    Reader::expect(bytes.size() == sizeof(stamp));
    std::memcpy(&stamp, bytes.data(), sizeof(stamp));
    return stamp;
  };
  const ByteView bytes = std::as_bytes(std::span(&own, 1));
  Bytes state(bytes.begin(), bytes.end());
  group.merge(state, [&](Bytes& ours, Block, ByteView theirs, Block) {
    if (stamp_in(ours) < stamp_in(theirs)) ours.assign(theirs.begin(), theirs.end());
  });
  return stamp_in(state);
}

}  // namespace

Turn::~Turn() {
  const std::scoped_lock lock(schedule().mutex);
  move_to(std::nullopt);
  if (has_begun_) schedule().is_taken = false;
  schedule().changed.notify_all();
}

void Turn::take(Group& group) {
  // A proposal holds up other sets until it is answered, and a member that is not here yet may be
  // waiting in one of those.
  group.barrier();

  Schedule& all = schedule();
  std::unique_lock lock(all.mutex);
  const Stamp proposal{all.count + 1, all.proposer};
  move_to(proposal);
  lock.unlock();
  const Stamp agreed = largest(group, proposal);
  lock.lock();
  move_to(agreed);
  lock.unlock();

  const auto begins = [&] {
    const std::scoped_lock guard(all.mutex);
    if (all.is_taken || all.aborts > 0 || *all.waiting.begin() != agreed) return false;
    return all.is_taken = has_begun_ = true;
  };
  group.waiter().until(begins,
                       "NCCL, which is busy with another process set or has yet to abort one.");
}

// Needs the mutex.
void Turn::move_to(std::optional<Stamp> stamp) {
  Schedule& all = schedule();
  if (stamp_) all.waiting.erase(*stamp_);
  stamp_ = stamp;
  if (!stamp) return;
  all.waiting.insert(*stamp);
  all.count = std::max(all.count, stamp->count);
}

// An abort waits for the whole GPU, so it could not end beside a kernel whose peer is lost. Nor may
// it come before the abort that is to end that kernel.
bool Turn::end_with(std::unique_ptr<Turn> turn, std::function<void()> abort) {
  Schedule& all = schedule();
  std::unique_lock lock(all.mutex);
  const bool had_begun = turn && std::exchange(turn->has_begun_, false);
  if (had_begun) all.aborting_since = Clock::now();
  ++all.aborts;
  lock.unlock();
  turn.reset();

  const auto returned = std::make_shared<bool>(false);
  const auto run = [&all, had_begun, returned, abort = std::move(abort)] {
    std::unique_lock guard(all.mutex);
    all.changed.wait(guard, [&] { return had_begun || !all.is_taken; });
    all.is_taken = true;
    all.aborting_since = Clock::now();
    guard.unlock();
    abort();
    guard.lock();
    all.is_taken = false;
    all.aborting_since.reset();
    --all.aborts;
    *returned = true;
    all.changed.notify_all();
  };
  try {
    std::thread(run).detach();
  } catch (const std::system_error&) {
    run();  // NCCL starts a thread for each launch, so this may be why it failed
  }

  lock.lock();
  all.changed.wait_until(lock, all.aborting_since.value_or(Clock::now()) + kLongestAbort,
                         [&] { return all.aborts == 0 || (all.is_taken && !all.aborting_since); });
  return *returned || !had_begun;
}

}  // namespace hvd::nccl
