#include "engine/driver.h"

#include <algorithm>
#include <new>
#include <tuple>
#include <utility>

namespace hvd {
namespace {

using namespace std::chrono_literals;

// More often, and the checks cost a waiting rank CPU; less, and short timeouts are overshot.
constexpr auto kStallCheckInterval = 100ms;
// A transfer that has not moved for this long gives way to a shutdown. Any that lasts this long
// runs the caller's signal handlers. Shorter, and Ctrl-C closes a set whose transfer was about to
// end; longer, and Ctrl-C and shutdown lag.
constexpr auto kStuck = 500ms;

// A failure that the other members need not be told of: they have heard, or are about to.
class CommonFailure : public Failure {
 public:
  explicit CommonFailure(const Failure& failure) : Failure(failure) {}
};

}  // namespace

Driver::Driver(ContextId context_id, const Membership& membership, Services& services,
               RequestQueue& queue, const Demands& demands)
    : context_id_(context_id),
      members_(membership.members),
      is_pair_(membership.is_pair),
      crowded_(services.settings.spare_cores < 0),
      services_(services),
      queue_(queue),
      demands_(demands),
      protocol_(std::make_unique<Protocol>(context_id, membership, services, queue,
                                           static_cast<Waiter&>(*this))),
      partners_(protocol_->partners()),
      stalls_(services.health, context_id, members_, membership.rank, demands.timeout) {}

Driver::~Driver() {
  if (held_by_transport_) std::ignore = protocol_.release();  // a send cannot be taken back
}

bool Driver::advance(bool may_open, const Interrupt* interrupt) {
  interrupt_ = interrupt;
  last_interrupt_ = {};
  const bool advanced = guarded([&] {
    // A receiver that has given up leaves its announcement behind, which a send would match at
    // once.
    if (is_pair_ && !protocol_->in_exchange() && queue_.has_unsent()) check_members();
    return protocol_->advance(may_open);
  });
  if (interruption_) std::rethrow_exception(std::exchange(interruption_, nullptr));
  return advanced;
}

void Driver::attend() {
  interrupt_ = nullptr;
  guarded([&] {
    protocol_->attend();
    return protocol_->advance(false);
  });
}

SpinPolicy Driver::spin_policy() const {
  // The shortest sleep is longer than most kernels, and the computation needs no core.
  if (protocol_->is_on_device()) return {.spin = crowded_ ? 0us : 20us, .yield = 10ms};
  // The progress thread shares a core with the computation that it hides behind, and a yield would
  // give that a whole time slice. Sleeping lets it poll for little.
  if (demands_.callers == 0) return {.spin = 20us, .yield = 0us};
  // A yield that finds the core free returns at once, but takes as long as a small allreduce.
  return {.spin = crowded_ ? 0us : 20us, .yield = 2ms};
}

void Driver::look_for_trouble() {
  guarded([&] {
    check_members();
    check_oldest_request();
    if (services_.timeline.recording()) services_.forward_events();
    return false;
  });
}

template <class Work>
bool Driver::guarded(Work work) {
  if (closed_) return false;
  try {
    if (demands_.stopping) throw CommonFailure({ErrorKind::kShutDown, demands_.stop_reason});
    return work();
  } catch (const CommonFailure& failure) {
    close(failure);
  } catch (const std::bad_alloc&) {
    abort(ErrorKind::kOther,
          "it ran out of memory in mid-transfer. Free some, then call shutdown and init.");
  } catch (const Failure& failure) {
    abort(failure.kind(), failure.what());
  } catch (const std::exception& error) {
    abort(ErrorKind::kOther, error.what());
  }
  return true;
}

void Driver::look_for_trouble(Obstacle obstacle, Clock::duration waited) {
  check_members();
  stalls_.check_transfer(obstacle, waited);
  if (waited >= kStuck && demands_.stopping)
    throw CommonFailure({ErrorKind::kShutDown, demands_.stop_reason});
  keep_responsive();
}

// An interrupted transfer has one more period in which to finish, and so leave the set usable.
void Driver::keep_responsive() {
  if (interrupt_ == nullptr) return;
  const Clock::time_point now = Clock::now();
  if (last_interrupt_ == Clock::time_point{}) last_interrupt_ = now;
  if (now - last_interrupt_ < kStuck) return;
  if (interruption_) {
    throw Failure("a transfer was interrupted. Call shutdown and init to start afresh.");
  }
  last_interrupt_ = now;
  try {
    (*interrupt_)();
  } catch (const std::exception&) {
    interruption_ = std::current_exception();
  }
}

void Driver::check_members() {
  Control& control = services_.health.control;
  control.poll();
  if (const auto failure = control.failure()) throw CommonFailure(*failure);
  if (const auto abort =
          control.abort_reason(context_id_, protocol_->finished_rounds(), members_)) {
    control.pass_on(context_id_, *abort, partners_);
    throw CommonFailure(abort->why);
  }
}

void Driver::check_oldest_request() {
  const Clock::time_point now = Clock::now();
  if (now - last_stall_check_ < kStallCheckInterval) return;
  last_stall_check_ = now;
  if (rounds_seen_ != protocol_->finished_rounds()) last_round_seen_ = now;
  rounds_seen_ = protocol_->finished_rounds();
  for (const RequestPtr& request : queue_.oldest(1)) {
    const Seconds quiet = now - std::max(request->submitted, last_round_seen_);
    if (demands_.callers > 0) stalls_.check_deadlock(quiet);
    // A join may last any time, so long as the others are at work.
    const bool joins = request->signature.kind == Kind::kJoin;
    stalls_.check_request(*request, joins ? quiet : Seconds(now - request->submitted));
  }
}

// Closes the set, and tells the other members why.
void Driver::abort(ErrorKind kind, const std::string& reason) {
  const Failure told(kind == ErrorKind::kTimeout ? kind : ErrorKind::kPeerLost,
                     "rank " + std::to_string(services_.health.rank) + " gave up: " + reason);
  services_.health.control.abort(context_id_, {protocol_->finished_rounds(), told}, partners_);
  close({kind, reason});
}

void Driver::close(const Failure& reason) {
  closed_ = true;
  if (!demands_.stopping || protocol_->in_exchange()) services_.health.control.note_loose_end();
  held_by_transport_ = !protocol_->close(reason);
}

}  // namespace hvd
