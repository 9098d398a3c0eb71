#include "backends/nccl/turn.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <list>
#include <mutex>
#include <random>
#include <set>
#include <span>
#include <system_error>
#include <thread>
#include <utility>

#include "common/errors.h"
#include "common/fork.h"
#include "common/wire.h"

namespace hvd::nccl {
namespace {

using namespace std::chrono_literals;

// An abort frees memory and joins threads. One that takes longer is waiting for a peer, whose own
// may be waiting for a collective with this rank. A shorter limit would let kernels start beside an
// ordinary abort.
constexpr auto kLongestAbort = 5s;

struct Abort {
  std::optional<Clock::time_point> start;

  bool holds_up_others() const { return !start || Clock::now() - *start < kLongestAbort; }
};

struct Schedule {
  std::mutex mutex;
  const std::uint64_t proposer =
      (std::uint64_t{std::random_device()()} << 32) | std::random_device()();
  std::uint64_t count = 0;  // the highest so far
  std::set<Stamp> waiting;
  bool is_taken = false;
  std::list<Abort> aborts;  // that have not returned. They go before any turn, in this order

  // Whether `holds` came true in time. It is called under the mutex.
  template <class Condition>
  bool poll(Condition holds, Clock::duration limit = Clock::duration::max()) {
    for (Backoff backoff; backoff.waited() < limit; backoff.pause({})) {
      if (const std::scoped_lock lock(mutex); holds()) return true;
    }
    return false;
  }
};

// One for all worlds, since an abort may outlast its own. Never destroyed, for the same reason.
Schedule& schedule() {
  static auto* const instance = new Schedule;
  return *instance;
}

thread_local bool has_stamp = false;

// Before CUDA's and NCCL's own exit handlers, which were registered earlier.
void await_aborts() {
  if (!is_forked_child()) schedule().poll([] { return schedule().aborts.empty(); }, kLongestAbort);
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
}

void Turn::take(Group& group) {
  if (has_stamp) {
    throw Failure(
        "NCCL cannot run in a signal handler that interrupted it. Set a flag there instead.");
  }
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
    if (all.is_taken || *all.waiting.begin() != agreed) return false;
    if (std::ranges::any_of(all.aborts, &Abort::holds_up_others)) return false;
    return all.is_taken = has_begun_ = true;
  };
  group.waiter().until(begins, "NCCL, which is busy with another process set.");
}

// Needs the mutex.
void Turn::move_to(std::optional<Stamp> stamp) {
  Schedule& all = schedule();
  if (!stamp_ && !stamp) return;
  if (stamp_) all.waiting.erase(*stamp_);
  stamp_ = stamp;
  has_stamp = stamp.has_value();
  if (!stamp) return;
  all.waiting.insert(*stamp);
  all.count = std::max(all.count, stamp->count);
}

// An abort waits for the whole GPU, so it could not end beside a kernel whose peer is lost. The one
// that is to end such a kernel therefore goes first.
bool Turn::end_with(std::unique_ptr<Turn> turn, std::function<void()> abort) {
  [[maybe_unused]] static const int registered = std::atexit(await_aborts);
  Schedule& all = schedule();
  const bool has_begun = turn && turn->has_begun_;
  std::unique_lock lock(all.mutex);
  const auto own = all.aborts.emplace(has_begun ? all.aborts.begin() : all.aborts.end());
  lock.unlock();
  turn.reset();

  const auto returned = std::make_shared<bool>(false);
  const auto run = [&all, own, returned, abort = std::move(abort)] {
    all.poll([&] {
      if (all.is_taken ||
          std::any_of(all.aborts.begin(), own, std::mem_fn(&Abort::holds_up_others)))
        return false;
      own->start = Clock::now();
      return true;
    });
    abort();
    const std::scoped_lock guard(all.mutex);
    all.aborts.erase(own);
    *returned = true;
  };
  try {
    std::thread(run).detach();
  } catch (const std::system_error&) {
    run();  // NCCL starts a thread for each launch, so this may be why it failed
  }
  return !has_begun || all.poll([&] { return *returned; }, kLongestAbort);
}

}  // namespace hvd::nccl
