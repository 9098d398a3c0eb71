#include "engine/health/stalls.h"

#include <cmath>
#include <vector>

#include "common/text.h"

namespace hvd {
namespace {

// A waiting rank answers within milliseconds. One that has not by now is taken to be elsewhere.
constexpr Seconds kTimeToAnswer{0.5};

std::string seconds_text(Seconds time) { return std::to_string(std::lround(time.count())) + " s"; }

}  // namespace

void StallWatch::check_request(const Request& request, Seconds waited) {
  if (waited >= health_.alarms.stall_warning / 2) last_seen_stalling_ = Clock::now();
  if (asked_about_ != request.name) asked_about_.reset();
  if (!asked_about_ && warning_is_due(waited)) {
    health_.control.ask(set_, request.name, members_);
    asked_about_ = request.name;
    asked_ = Clock::now();
  } else if (asked_about_ && Clock::now() - asked_ > kTimeToAnswer) {
    asked_about_.reset();
    if (waited >= health_.alarms.stall_warning) report(request, waited);
  }
}

void StallWatch::check_deadlock(Seconds quiet) {
  if (std::isinf(health_.alarms.stall_warning.count())) return;
  if (const auto report = health_.deadlock.check(health_.control, health_.rank, quiet)) {
    health_.warn(*report);
  }
}

bool StallWatch::will_report() const {
  return Clock::now() - last_seen_stalling_.load() < kTimeToAnswer;
}

void StallWatch::check_transfer(int peer, Seconds waited) {
  if (!warning_is_due(waited)) return;
  const std::string cause =
      members_[peer] == health_.rank
          ? "this rank's GPU, which has yet to finish the work queued before the collective."
          : "rank " + std::to_string(members_[peer]) +
                ". That rank, or one that it waits for, is stopped or cut off.";
  raise_alarm("Stalled for " + seconds_text(waited) + " in mid-transfer, waiting for " + cause,
              waited, true);
}

bool StallWatch::warning_is_due(Seconds waited) const {
  const Alarms& alarms = health_.alarms;
  return waited >= alarms.stall_shutdown ||
         (waited >= alarms.stall_warning && Clock::now() - last_alarm_ >= alarms.stall_warning);
}

void StallWatch::report(const Request& request, Seconds waited) {
  const Statuses statuses = health_.control.take_statuses(set_);
  std::vector<int> submitted, missing;
  bool left_to_another = false;
  for (const int rank : members_) {
    const auto found = statuses.find(rank);
    const bool answered = found != statuses.end();
    (answered && found->second.has_it ? submitted : missing).push_back(rank);
    left_to_another |= answered && found->second.stalled && rank < health_.rank;
  }
  const std::string finding =
      missing.empty() ? "all ranks, but they cannot reach each other. Check the network."
                      : ranks_text(submitted) + " and not by " + ranks_text(missing) + ".";
  raise_alarm("Stalled for " + seconds_text(waited) + ": " + label(request) + " was submitted by " +
                  finding + status_text(statuses, {members_.begin(), members_.end()}),
              waited, !left_to_another);
}

void StallWatch::raise_alarm(const std::string& message, Seconds waited, bool warns) {
  last_alarm_ = Clock::now();
  if (waited >= health_.alarms.stall_shutdown) {
    throw Failure(ErrorKind::kTimeout,
                  message + "\nGiving up, as HOROVOD_STALL_SHUTDOWN_TIME_SECONDS asks.");
  }
  if (warns) health_.warn(message);
}

}  // namespace hvd
