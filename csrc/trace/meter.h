// The counters behind `hvd.report`, which are always on. Thread-safe.
//
// Cost: a hash of its name for each request, and another for each wait. It never reads the clock.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "common/spin_lock.h"
#include "request/request.h"
#include "request/task.h"
#include "trace/ledger.h"

namespace hvd {

class Meter {
 public:
  // A process set's entry, which stays in place at least until `end_set`.
  struct Set {
    int size;
    bool has_ended = false, is_used = false;
    Delays delays{};
  };

  Meter(std::string host, int ranks) : host_(std::move(host)), blame_(ranks) {}

  Set& add_set(SetKey key, int size);
  void end_set(Set& set);

  // A caller was blocked on `request`, until a round in which that other rank came last.
  void waited(Set& set, const Request& request, Clock::duration time, std::optional<int> last);
  void travelled_inline(Set& set, const Request& request);
  void transferred(Set& set, std::span<const Task> fused, Clock::duration time);

  // Since the last `reset`, or else the first request: a script may take long to set itself up.
  Ledger ledger() const;
  void reset();

 private:
  struct Tensor {
    std::string title;
    Cost cost;
  };

  // These expect the mutex to be held.
  Cost& count(Set& set, const Request& request, std::size_t bytes);
  Cost& cost_of(const Request& request);

  const std::string host_;
  mutable SpinLock mutex_;
  std::optional<Clock::time_point> since_;
  std::uint64_t bus_bytes_ = 0;
  std::map<SetKey, Set> sets_;
  std::vector<Clock::duration> blame_;
  std::unordered_map<std::uint64_t, Tensor> tensors_;  // by a hash
  decltype(tensors_)::value_type* latest_ = nullptr;   // which a wait or a loop asks for again
};

}  // namespace hvd
