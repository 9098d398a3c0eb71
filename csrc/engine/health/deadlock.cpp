#include "engine/health/deadlock.h"

#include <algorithm>
#include <limits>
#include <vector>

namespace hvd {
namespace {

using namespace std::chrono_literals;

// Shorter, and each checkpoint would draw a question to every rank; longer, and the report is late.
constexpr auto kQuiet = 3s;
// Evidence older than this says nothing of the present.
constexpr auto kFresh = 2s;
// Keeps these questions apart from those about a process set.
constexpr ContextId kWholeJob = std::numeric_limits<ContextId>::max();

}  // namespace

std::optional<std::string> DeadlockWatch::check(Control& control, int rank, Seconds quiet) {
  if (quiet < kQuiet) return std::nullopt;
  const std::scoped_lock lock(mutex_);
  reported_ = reported_ && blocked();
  const Clock::time_point now = Clock::now();
  last_blocked_ = now;
  const std::vector<int> ranks = control.remaining();
  if (reported_ || ranks[0] != rank) return std::nullopt;

  if (asked_) {
    if (now - *asked_ < kFresh / 2 || !control.all_have_answered(kWholeJob, ranks)) {
      return std::nullopt;
    }
    const Statuses statuses = control.take_statuses(kWholeJob);
    const auto is_blocked = [&](int other) { return statuses.at(other).blocked; };
    if (now - *asked_ < kFresh && std::ranges::all_of(ranks, is_blocked)) {
      reported_ = true;
      asked_.reset();
      return "This looks like a deadlock: every rank is blocked, and no request matches. Have all "
             "ranks make the same blocking calls in the same order." +
             status_text(statuses, ranks);
    }
  }
  control.ask(kWholeJob, {}, ranks);
  asked_ = now;
  return std::nullopt;
}

bool DeadlockWatch::blocked() const { return Clock::now() - last_blocked_.load() < kFresh / 2; }

}  // namespace hvd
