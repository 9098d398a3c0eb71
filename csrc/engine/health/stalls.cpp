#include "engine/health/stalls.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "common/text.h"

namespace hvd {
namespace {

// A waiting rank answers within milliseconds. One that has not by now is taken to be elsewhere.
// Shorter, and a rank on a loaded host is blamed; longer, and every report is late.
constexpr Seconds kTimeToAnswer{0.5};
// Shorter, and in a large set many would ask before the first question reached them. Longer,
// and the report is late whenever the low ranks are the absent ones.
constexpr Seconds kLongestDeferral{15};

constexpr const char* kNotMet =
    "all ranks, and yet they have not met. Between hosts, name a network that all reach, as with "
    "horovodrun --network-interface.";
constexpr const char* kSilence =
    "\nA rank that is busy outside hvd gives no answer. With HVD_STALL_STACKS=1 it says where it "
    "is.";
constexpr const char* kSilenceWithStacks =
    "\nA rank that gives no answer is stopped, out of reach, or in a call that holds the GIL.";

std::string seconds_text(Seconds time) { return std::to_string(std::lround(time.count())) + " s"; }

}  // namespace

StallWatch::StallWatch(Health& health, ContextId set, std::span<const int> members, int position,
                       const std::atomic<Seconds>& timeout)
    : health_(health),
      set_(set),
      members_(members),
      timeout_(timeout),
      deferral_(position * std::min(kTimeToAnswer, kLongestDeferral / members.size())) {}

void StallWatch::check_request(const Request& request, Seconds waited) {
  if (asked_about_ != request.name) asked_about_.reset();
  if (!asked_about_ && question_is_due(waited)) {
    health_.control.ask(set_, request.name, members_);
    asked_about_ = request.name;
    asked_ = Clock::now();
  } else if (asked_about_ && Clock::now() - asked_ > kTimeToAnswer) {
    asked_about_.reset();
    if (waited >= alarms().stall_warning) report(request, waited);
  }
}

void StallWatch::check_deadlock(Seconds quiet) {
  if (std::isinf(health_.alarms.stall_warning.count())) return;
  if (const auto report = health_.deadlock.check(health_.control, health_.rank, quiet)) {
    health_.warn(*report);
  }
}

void StallWatch::check_transfer(Obstacle obstacle, Seconds waited) {
  if (!warning_is_due(waited)) return;
  const int* peer = std::get_if<int>(&obstacle);
  const std::string cause = peer == nullptr ? std::string(std::get<std::string_view>(obstacle))
                                            : "rank " + std::to_string(members_[*peer]) +
                                                  ", which may itself be waiting for another.";
  raise_alarm("Stalled for " + seconds_text(waited) + " in mid-transfer, waiting for " + cause,
              waited);
}

Alarms StallWatch::alarms() const {
  const Seconds timeout = timeout_;
  return {std::min(health_.alarms.stall_warning, timeout),
          std::min(health_.alarms.stall_shutdown, timeout)};
}

bool StallWatch::question_is_due(Seconds waited) const {
  const Alarms alarms = this->alarms();
  if (waited < alarms.stall_warning + deferral_) return false;
  const Seconds since_last = Clock::now() - health_.control.last_question(set_);
  // The last to ask may be about to give up, for all.
  if (waited >= alarms.stall_shutdown + deferral_ && since_last >= 2 * kTimeToAnswer) return true;
  return since_last >= alarms.stall_warning + deferral_;
}

bool StallWatch::warning_is_due(Seconds waited) const {
  const Alarms alarms = this->alarms();
  return waited >= alarms.stall_shutdown ||
         (waited >= alarms.stall_warning && Clock::now() - last_alarm_ >= alarms.stall_warning);
}

void StallWatch::report(const Request& request, Seconds waited) {
  const Statuses statuses = health_.control.take_statuses(set_);
  std::vector<int> submitted, missing;
  for (const int rank : members_) {
    const auto found = statuses.find(rank);
    (found != statuses.end() && found->second.has_it ? submitted : missing).push_back(rank);
  }
  // The last rank may have come just now.
  const auto is_new = [](const auto& answer) { return answer.second.is_new; };
  if (missing.empty() && std::ranges::any_of(statuses, is_new)) return;
  const bool all_answered = statuses.size() == members_.size();
  const std::string finding = missing.empty()
                                  ? kNotMet
                                  : ranks_text(submitted) + " and not by " + ranks_text(missing) +
                                        (all_answered ? "." : ", as far as is known.");
  const char* silence = health_.alarms.tells_stacks ? kSilenceWithStacks : kSilence;
  raise_alarm("Stalled for " + seconds_text(waited) + ": " + label(request) + " was submitted by " +
                  finding + status_text(statuses, {members_.begin(), members_.end()}) +
                  (all_answered ? "" : silence),
              waited);
}

void StallWatch::raise_alarm(const std::string& message, Seconds waited) {
  last_alarm_ = Clock::now();
  if (waited >= health_.alarms.stall_shutdown) {
    throw Failure(ErrorKind::kTimeout,
                  message + "\nGiving up, as HOROVOD_STALL_SHUTDOWN_TIME_SECONDS asks.");
  }
  if (const Seconds timeout = timeout_; waited >= timeout) {
    throw Failure(ErrorKind::kTimeout, message + "\nTimed out, as the group's timeout of " +
                                           real_text(timeout.count()) + " s asks.");
  }
  health_.warn(message);
}

}  // namespace hvd
