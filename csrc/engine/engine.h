// One process set's engine: takes requests from any thread, and decides which thread works on them.
//
// Threads take turns at the driver. A caller that blocks takes one, because handing work to another
// thread costs more than a small allreduce. The progress thread takes turns only while requests are
// pending and no caller is waiting; with nothing pending, no thread runs.
//
// Each set has an engine of its own, so sets that overlap cannot block each other.
#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "engine/driver.h"
#include "engine/idleness.h"
#include "engine/pairs.h"
#include "engine/request_queue.h"
#include "engine/services.h"

namespace hvd {

class Engine : public std::enable_shared_from_this<Engine> {
 public:
  Engine(ContextId context_id, const Membership& membership, std::shared_ptr<Services> services);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine() { stop("its process set no longer exists."); }

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(members_.size()); }
  ContextId context_id() const { return context_id_; }
  RankContext rank_context() const {
    return {members_, services_->health.rank, context_id_ == 0, services_->settings.adasum_hosts};
  }
  // Of a reducescatter's.
  std::size_t own_rows(std::size_t rows) const {
    return scattered_rows(rows, size(), rank_).size();
  }
  const RequestQueue& queue() const { return queue_; }
  const std::vector<int>& partners() const { return driver_.partners(); }
  const Protocol& protocol() const { return driver_.protocol(); }  // while nothing is pending
  Pairs& pairs() { return pairs_; }

  // A request that has waited this long closes the set, or the pair.
  void set_timeout(Seconds timeout);
  Seconds timeout() const { return demands_.timeout; }

  // Never completes the request: follow it with `wait` or `progress_in_background`. Throws for a
  // bad argument.
  void submit(const RequestPtr& request);
  void progress_in_background();
  // Whether the unsent requests would only wait there for their caller.
  bool may_linger() const {
    const auto unsent = queue_.unsent();
    return unsent && unsent->may_linger && !overlap_pays_;
  }
  // For a caller that polls after all, or no longer means to wait.
  void hurry();

  // If `interrupt` throws, the request stays with the engine.
  void wait(const Request& request, const Interrupt& interrupt);

  // With nothing pending, this rank attends no round, so it hears no summons, and others cannot
  // tell that it is absent from their requests. A caller that waits in another set makes up for
  // that.
  void attend();
  // The global ranks that `request` is known to wait for.
  std::vector<int> absent_from(const Request& request) const;
  // In a pair: whether the peer has submitted the next message under `name`. It may take several
  // calls to hear of that. Throws once the peer is gone.
  bool is_offered(const std::string& name);
  // Whether this thread's `interrupt` has come in the middle of a transfer.
  bool is_interrupted();

  // Has the progress thread `wait` at once, for a caller that cannot block and will soon have
  // nothing else to do. If `interrupt` throws, that thread stops waiting.
  void wait_in_background(RequestPtr request, Interrupt interrupt);

  // Fails what is pending and what comes later, but first lets a moving transfer finish.
  void stop(const std::string& reason);

 private:
  class Caller;
  class Turn;

  void drive(const Request& request, const Interrupt& interrupt, Backoff& backoff);
  void start_progress_thread();
  void serve();
  void wait_for_delegated(std::unique_lock<std::mutex>& lock);
  Clock::time_point unsent_due() const;
  void doze(std::unique_lock<std::mutex>& lock, Clock::time_point due);
  bool turn_is_free() const { return turn_ == std::thread::id(); }

  const ContextId context_id_;
  const std::vector<int> members_;
  const int rank_;
  const bool is_pair_;
  const bool spans_hosts_;
  const bool overlap_pays_;
  const std::shared_ptr<Services> services_;
  RequestQueue queue_;
  Demands demands_;
  Driver driver_;
  Pairs pairs_;

  std::mutex mutex_;
  std::condition_variable for_callers_, for_progress_;
  std::thread::id turn_;                                    // of the thread that may use the driver
  std::deque<std::pair<RequestPtr, Interrupt>> delegated_;  // by `wait_in_background`
  bool progress_has_timer_ = false, lacked_thread_ = false;
  Idleness idleness_;
  std::thread progress_;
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

}  // namespace hvd
