// The part of an Engine that serves asynchronous calls: when its thread starts, works and sleeps.
#include <algorithm>
#include <system_error>
#include <utility>

#include "common/fork.h"
#include "engine/engine.h"

namespace hvd {
namespace {

using namespace std::chrono_literals;

// The progress thread opens a round when the unsent requests are this old or this large. Sooner,
// and each small gradient pays for a wake-up and a round; later, and less hides behind the backward
// pass.
constexpr auto kUnsentDelay = 2ms;
constexpr std::size_t kUnsentBytes = std::size_t{1} << 20;

// Within a host a transfer is the CPU's work, so with no core to spare it cannot hide behind a
// computation. It would only interrupt that, and at moments when the peers' threads are not
// running. The unsent requests then linger until some member waits or goes idle, or for this long.
// A longer limit would hold up a rank that depends on them in some way that hvd cannot see.
constexpr auto kLongestLinger = 1s;

}  // namespace

void Engine::progress_in_background() {
  if (is_forked_child()) return;
  const std::scoped_lock lock(mutex_);
  if (demands_.stopping) return;
  try {
    start_progress_thread();
  } catch (const std::system_error& error) {
    // Not thrown on, since destructors call this. The next call tries again.
    if (std::exchange(lacked_thread_, true)) return;
    services_->health.warn(std::string("no thread could be started (") + error.what() +
                           "), so asynchronous calls advance only in synchronize. Raise the limit "
                           "on processes or on memory (ulimit -u, ulimit -v).");
  }
  if (!progress_has_timer_ || unsent_due() == Clock::time_point::min()) for_progress_.notify_one();
}

void Engine::wait_in_background(RequestPtr request, Interrupt interrupt) {
  const std::scoped_lock lock(mutex_);
  if (demands_.stopping) return;
  delegated_.emplace_back(std::move(request), std::move(interrupt));
  start_progress_thread();
  for_progress_.notify_one();
}

// The thread keeps the engine, since a request's callback may stop it and let go of it.
void Engine::start_progress_thread() {
  if (progress_.joinable()) return;
  progress_ = std::thread([self = shared_from_this()] { self->serve(); });
}

void Engine::hurry() {
  if (is_forked_child()) return;
  queue_.hurry();
  progress_in_background();
}

void Engine::serve() {
  std::unique_lock lock(mutex_);
  Backoff backoff;
  bool look_for_trouble = false;
  bool dozed = false;
  while (!demands_.stopping) {
    if (!delegated_.empty()) {
      wait_for_delegated(lock);
      continue;
    }
    if (demands_.callers > 0 || !turn_is_free() || queue_.empty()) {
      for_progress_.wait(lock);
      backoff = {};
      continue;
    }
    const Clock::time_point due = unsent_due();
    const bool may_open = due <= Clock::now();
    // Between dozes it looks once, in case another member has opened a round.
    const bool at_leisure = !may_open && !driver_.protocol().listening();
    dozed = at_leisure && !dozed;
    if (dozed) {
      doze(lock, due);
      continue;
    }
    {
      const Turn turn(*this, lock);
      if (std::exchange(look_for_trouble, false)) driver_.look_for_trouble();
      if (driver_.advance(may_open, nullptr) || at_leisure) {
        backoff = {};
        continue;
      }
    }
    // Pauses between turns, so that a caller who arrives need not wait for this thread to wake.
    lock.unlock();
    look_for_trouble = backoff.pause(driver_.spin_policy());
    lock.lock();
  }
}

// Waiting for the oldest completes whichever others are ready meanwhile.
void Engine::wait_for_delegated(std::unique_lock<std::mutex>& lock) {
  try {
    // In this scope, so that the caller's objects are gone before the lock is back.
    const auto [request, interrupt] = std::move(delegated_.front());
    delegated_.pop_front();
    lock.unlock();
    wait(*request, interrupt);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): `interrupt` has told its owner
  }
  lock.lock();
}

Clock::time_point Engine::unsent_due() const {
  const auto unsent = queue_.unsent();
  if (!unsent) return Clock::now() + kUnsentDelay;
  if (unsent->may_linger && !overlap_pays_) return unsent->since + kLongestLinger;
  // The peer of a message usually awaits it already.
  if (is_pair_ || unsent->bytes >= kUnsentBytes) return Clock::time_point::min();
  return unsent->since + kUnsentDelay;
}

void Engine::doze(std::unique_lock<std::mutex>& lock, Clock::time_point due) {
  progress_has_timer_ = true;
  for_progress_.wait_until(lock, std::min(due, Clock::now() + kUnsentDelay));
  progress_has_timer_ = false;
  if (idleness_.observe()) queue_.hurry();
}

}  // namespace hvd
