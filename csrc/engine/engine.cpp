#include "engine/engine.h"

#include <algorithm>
#include <utility>

#include "common/fork.h"

namespace hvd {
namespace {

using namespace std::chrono_literals;

// How often a blocked caller runs its signal handlers. More often, and it keeps taking the GIL from
// other threads; less, and Ctrl-C lags.
constexpr auto kInterruptInterval = 50ms;

// To count a shorter wait would add noticeably to it. A higher limit would hide waits from reports.
constexpr auto kShortestWait = 2us;

}  // namespace

// A thread inside `wait`. What it leaves pending goes back to the progress thread.
class Engine::Caller {
 public:
  explicit Caller(Engine& engine) : engine_(engine) { ++engine_.demands_.callers; }
  Caller(const Caller&) = delete;
  Caller& operator=(const Caller&) = delete;
  ~Caller() {  // NOLINT(bugprone-exception-escape): an engine always has a shared owner
    --engine_.demands_.callers;
    if (!engine_.queue_.empty()) engine_.progress_in_background();
  }

 private:
  Engine& engine_;
};

Engine::Engine(ContextId context_id, const Membership& membership,
               std::shared_ptr<Services> services)
    : context_id_(context_id),
      members_(membership.members),
      rank_(membership.rank),
      is_pair_(membership.is_pair),
      spans_hosts_(std::ranges::count(membership.hosts, membership.hosts[0]) < size()),
      overlap_pays_(spans_hosts_ || size() == 1 || services->settings.spare_cores > 0),
      services_(std::move(services)),
      driver_(context_id, membership, *services_, queue_, demands_),
      pairs_(*this, membership.first_channel + Membership::kChannels, services_) {}

void Engine::set_timeout(Seconds timeout) {
  demands_.timeout = timeout;
  for (const auto& pair : pairs_.all()) pair->set_timeout(timeout);
}

void Engine::submit(const RequestPtr& request) {
  if (is_forked_child()) {
    throw Failure(
        rank_context().explain(request->signature.kind,
                               "this process was forked from that rank, and is no part of the job. "
                               "Make the call in the parent."));
  }
  request->signature.uneven = !request->splits.empty();
  check_arguments(*request, rank_context());
  mark_overflow(*request, size(), spans_hosts_);
  queue_.add(request, rank_context(), services_->timeline);
}

void Engine::wait(const Request& request, const Interrupt& interrupt) {
  if (is_forked_child()) throw Failure(label(request) + " belongs to this process's parent.");
  const Caller caller(*this);
  for (Backoff backoff;; interrupt()) {
    std::unique_lock lock(mutex_);
    if (turn_ == std::this_thread::get_id()) {
      throw Failure(label(request) +
                    " cannot run in a signal handler that interrupted a transfer.");
    }
    const auto may_go_on = [&] { return request.done || turn_is_free(); };
    if (!may_go_on() && !for_callers_.wait_for(lock, kInterruptInterval, may_go_on)) continue;
    if (!request.done) {
      const Turn turn(*this, lock);
      drive(request, interrupt, backoff);
    }
    if (request.done) return;
  }
}

void Engine::attend() {
  if (std::unique_lock lock(mutex_); !demands_.stopping && turn_is_free() && queue_.empty()) {
    const Turn turn(*this, lock);
    driver_.attend();
  }
  if (!queue_.empty()) progress_in_background();
}

std::vector<int> Engine::absent_from(const Request& request) const {
  // A peer that has yet to make its end of a pair attends no round, so only its silence tells.
  constexpr auto kSilence = 1s;
  if (is_pair_ && !protocol().has_met() && Clock::now() - request.submitted >= kSilence) {
    return {members_[1 - rank_]};
  }
  return protocol().absent_from(request.name);
}

bool Engine::is_offered(const std::string& name) {
  attend();
  if (std::unique_lock lock(mutex_); turn_is_free() && queue_.empty()) {
    const Turn turn(*this, lock);
    driver_.look_for_trouble();
  }
  return !protocol().absent_from(queue_.next_message(name, rank_context())).empty();
}

bool Engine::is_interrupted() {
  const std::scoped_lock lock(mutex_);
  return turn_ == std::this_thread::get_id();
}

// Returns early when `interrupt` is due, which is called between turns, and after a round that may
// have finished another caller's request.
void Engine::drive(const Request& request, const Interrupt& interrupt, Backoff& backoff) {
  const Clock::duration until = backoff.waited() + kInterruptInterval;
  while (!request.done && backoff.waited() < until) {
    if (driver_.advance(true, &interrupt)) {
      if (backoff.waited() >= kShortestWait) driver_.note_wait(request, backoff.waited());
      backoff = {};
      return;
    }
    if (backoff.pause(driver_.spin_policy())) driver_.look_for_trouble();
  }
}

void Engine::stop(const std::string& reason) {
  pairs_.stop(reason);
  decltype(delegated_) dropped;  // outlives the lock, since it holds its callers' objects
  std::unique_lock lock(mutex_);
  if (!demands_.stopping) demands_.stop_reason = reason;
  demands_.stopping = true;
  for_progress_.notify_one();
  dropped.swap(delegated_);
  const std::thread::id self = std::this_thread::get_id();
  // That thread may be this one, or be waiting for this one's turn.
  if (progress_.joinable() && (progress_.get_id() == self || turn_ == self)) progress_.detach();
  if (std::thread progress = std::move(progress_); progress.joinable()) {
    lock.unlock();
    progress.join();
    lock.lock();
  }
  // In a callback, or a signal handler that interrupted a transfer, which will see to the rest.
  if (turn_ == self) return;
  for_callers_.wait(lock, [&] { return turn_is_free(); });
  const Turn turn(*this, lock);
  driver_.advance(false, nullptr);
}

}  // namespace hvd
