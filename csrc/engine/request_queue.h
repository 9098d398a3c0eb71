// This rank's requests in one process set, from submission until they are done. Thread-safe.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "common/spin_lock.h"
#include "request/arguments.h"
#include "request/request.h"
#include "trace/timeline.h"

namespace hvd {

class RequestQueue {
 public:
  // The requests that no round has announced yet.
  struct Unsent {
    std::size_t bytes;
    Clock::time_point since;
    bool may_linger;  // all of it is the CPU's work, and will be awaited
  };

  // What a stall report shows of a request.
  struct Trace {
    Clock::time_point submitted;
    Kind kind;
    std::string name;
  };
  static constexpr std::size_t kRemembered = 3;

  // Gives the request its full name. Throws if that is pending already, or the queue is closed.
  void add(const RequestPtr& request, const RankContext& context, Timeline& timeline);

  bool empty() const;
  std::optional<Unsent> unsent() const;
  // For a poll: it takes no lock.
  bool has_unsent() const { return has_unsent_.load(std::memory_order_relaxed); }
  // Ends `may_linger` for what is unsent now.
  void hurry();
  // Whether some announced request waits for its match.
  bool awaits_match() const;
  // Replaces `news` with the unsent requests.
  void take_unsent(std::vector<RequestPtr>& news);

  // What the next message under `name` will be called. Throws if the queue is closed.
  std::string next_message(const std::string& name, const RankContext& context) const;

  RequestPtr find(std::string_view name) const;
  std::vector<RequestPtr> oldest(std::size_t count) const;  // O(count)
  std::vector<Trace> last_finished() const;                 // in no order

  // Frees the request's name.
  void remove(const Request& request);
  // After a join, ranks have made different numbers of unnamed requests.
  void restart_numbering();

  // Refuses all further requests for this reason, and hands over those that it has.
  std::vector<RequestPtr> close(const Failure& reason);

 private:
  // Linked in the order of submission.
  struct Entry {
    RequestPtr request;
    Entry *older = nullptr, *newer = nullptr;
  };

  // These expect the mutex to be held.
  void complete_name(Request& request);
  bool insert(const RequestPtr& request);
  std::vector<RequestPtr> first(std::size_t count) const;

  mutable SpinLock mutex_;
  std::unordered_map<std::string_view, Entry> pending_;  // keys are the requests' own names
  decltype(pending_)::node_type spare_;  // the last to be removed, which saves an allocation
  Entry *oldest_ = nullptr, *newest_ = nullptr;
  std::vector<RequestPtr> unsent_;
  std::size_t unsent_bytes_ = 0;
  bool unsent_may_linger_ = false;
  std::atomic<bool> has_unsent_ = false;
  std::uint64_t unnamed_ = 0, barriers_ = 0;
  std::unordered_map<std::string, std::uint64_t> messages_;  // how many have had each name
  std::array<Trace, kRemembered> finished_{};
  std::size_t finished_count_ = 0;
  std::optional<Failure> closed_;
};

}  // namespace hvd
