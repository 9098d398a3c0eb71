// Runs a process set's protocol, and makes sure that every wait in it ends: in a result, in a
// failure that names the cause, or in a repeated warning. For one thread at a time.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "engine/health/stalls.h"
#include "engine/protocol.h"
#include "engine/request_queue.h"
#include "engine/services.h"

namespace hvd {

// Runs on a waiting caller's thread several times a second, under no lock, and may throw.
using Interrupt = std::function<void()>;

// What the driver needs to know of the engine's other threads.
struct Demands {
  std::atomic<int> callers = 0;  // threads blocked on a request
  std::atomic<bool> stopping = false;
  std::string stop_reason;  // set before `stopping`
  std::atomic<Seconds> timeout = Seconds(std::numeric_limits<double>::infinity());
};

class Driver final : private Waiter {
 public:
  Driver(ContextId context_id, const Membership& membership, Services& services,
         RequestQueue& queue, const Demands& demands);
  ~Driver() override;

  // Protocol::advance, where a failure closes the set instead of being thrown. A transfer cannot be
  // resumed, so if `interrupt` throws during one that does not then end soon, the set is closed.
  bool advance(bool may_open, const Interrupt* interrupt);
  // Moves on a round that another member has opened, though nothing is pending here.
  void attend();
  void note_wait(const Request& request, Clock::duration time) {
    protocol_->note_wait(request, time);
  }

  // For the pauses between fruitless calls of `advance`.
  SpinPolicy spin_policy() const override;
  void look_for_trouble();

  const Protocol& protocol() const { return *protocol_; }
  const std::vector<int>& partners() const { return partners_; }

 private:
  template <class Work>
  bool guarded(Work work);
  void look_for_trouble(Obstacle obstacle, Clock::duration waited) override;
  void keep_responsive() override;
  void check_members();
  void check_oldest_request();
  void abort(ErrorKind kind, const std::string& reason);
  void close(const Failure& reason);

  ContextId context_id_;
  std::vector<int> members_;
  bool is_pair_;
  bool crowded_;  // more ranks on this host than they have cores
  Services& services_;
  RequestQueue& queue_;
  const Demands& demands_;
  std::unique_ptr<Protocol> protocol_;
  std::vector<int> partners_;
  StallWatch stalls_;

  const Interrupt* interrupt_ = nullptr;
  std::exception_ptr interruption_;
  Clock::time_point last_interrupt_{}, last_stall_check_{}, last_round_seen_{};
  std::uint64_t rounds_seen_ = 0;
  bool closed_ = false, held_by_transport_ = false;
};

}  // namespace hvd
