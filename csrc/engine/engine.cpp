#include "engine/engine.h"

#include <algorithm>
#include <system_error>
#include <utility>

#include "common/fork.h"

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
constexpr auto kLongestLinger = 1s;

constexpr auto kInterruptInterval = 50ms;

// To count a shorter wait would add noticeably to it.
constexpr auto kShortestWait = 2us;

// A GPU's values are not there yet to be looked at.
bool may_overflow(const Request& request, int ranks) {
  const Signature& signature = request.signature;
  for (std::size_t i = 0; signature.op == Op::kAverage && i < signature.tensors.size(); ++i) {
    const Layout& tensor = signature.tensors[i];
    if (tensor.dtype != DType::kFloat16) continue;
    if (tensor.on_device ||
        !sum_fits_float16(signature.reduction(tensor, ranks), request.operands[i].in,
                          tensor.bytes() / tensor.item_bytes)) {
      return true;
    }
  }
  return false;
}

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

// Takes the free turn, and gives up the mutex for as long as it has it.
class Engine::Turn {
 public:
  Turn(Engine& engine, std::unique_lock<std::mutex>& lock) : engine_(engine), lock_(lock) {
    engine_.turn_ = std::this_thread::get_id();
    lock_.unlock();
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() {
    lock_.lock();
    engine_.turn_ = {};
    engine_.for_callers_.notify_all();
  }

 private:
  Engine& engine_;
  std::unique_lock<std::mutex>& lock_;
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
  request->signature.may_overflow = spans_hosts_ && may_overflow(*request, size());
  queue_.add(request, rank_context(), services_->timeline);
}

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
