// What the members of a process set do together: a round, then the collectives that it matched,
// over and over. For one thread at a time; the engine says which.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "backends/backend.h"
#include "collectives/group/group.h"
#include "engine/matching/matcher.h"
#include "engine/matching/round.h"
#include "engine/request_queue.h"
#include "engine/services.h"
#include "trace/stopwatch.h"

namespace hvd {

class Protocol {
 public:
  Protocol(ContextId context_id, const Membership& membership, Services& services,
           RequestQueue& queue, Waiter& waiter);
  Protocol(const Protocol&) = delete;
  Protocol& operator=(const Protocol&) = delete;
  ~Protocol() { services_.meter.end_set(metered_); }

  // Never waits for a rank that has yet to submit. If that lets a round finish, runs what it
  // matched and returns true. Only news opens a round, and only if `may_open`; but a member with
  // anything pending attends any round that another opens. With nothing pending it attends none,
  // since nothing can complete without it.
  bool advance(bool may_open);
  // Opens this rank's side of another's round, even with nothing pending.
  void attend();
  // A caller was blocked on `request` for that long, until the round that has just finished.
  void note_wait(const Request& request, Clock::duration time);

  // What the rounds so far have told, in global ranks. These three are for any thread.
  bool has_met() const { return has_met_.load(std::memory_order_relaxed); }
  std::vector<int> absent_from(const std::string& name) const;
  std::map<std::string, std::vector<int>> summonses() const;

  // The global ranks that this one waits for in a round, and that wait for it.
  std::vector<int> partners() { return global(group_.butterfly().partners()); }

  // Whether `advance` has anything to look out for, the unsent requests apart.
  bool listening() const { return round_.is_open() || queue_.awaits_match(); }

  // Whether a collective of GPU tensors is running. For any thread.
  bool is_on_device() const { return on_device_.load(std::memory_order_relaxed); }

  bool in_exchange() const { return round_.is_open() || !news_.empty() || !tasks_.empty(); }

  // Those whose collectives have finished too.
  std::uint64_t finished_rounds() const { return finished_rounds_; }
  std::uint64_t inline_requests() const { return inline_requests_; }
  Counters counters() const { return group_.counters(); }

  // Ends all traffic and fails every request. False if this object's memory may still be touched.
  bool close(const Failure& reason);

 private:
  void open_round();
  std::vector<int> global(std::vector<int> ranks) const;
  void accept_unanimous();
  void accept_announcements();
  void trace_tasks();
  void run_tasks();
  Communicator& communicator_for(const Task& task) const;
  void finish(Request& request);

  std::vector<int> members_;
  Services& services_;
  RequestQueue& queue_;
  Meter::Set& metered_;
  Stopwatch stopwatch_;
  Group group_;
  std::vector<std::unique_ptr<Communicator>> communicators_;  // one for each back end
  Round round_;
  Matcher matcher_;
  mutable std::mutex matcher_mutex_;
  std::vector<RequestPtr> news_;
  std::vector<Task> tasks_;
  int last_to_arrive_ = -1;  // in the last round
  std::atomic<bool> on_device_ = false, has_met_ = false;
  std::uint64_t finished_rounds_ = 0, inline_requests_ = 0;
};

}  // namespace hvd
