// One call of a collective on one rank.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/bytes.h"
#include "common/errors.h"
#include "common/spin_lock.h"
#include "common/waiter.h"
#include "device/current.h"
#include "request/signature.h"

namespace hvd {

struct Offer {
  std::size_t rows;
  std::function<void()> withdraw;  // frees it. Only for `empty_caches`
};

// One tensor's memory. The caller keeps it alive, and leaves it alone, until the request is done.
struct Operand {
  const std::byte* in = nullptr;
  // May be `in`. An allgather or alltoall may leave it null, and finds its result in `owned`.
  std::byte* out = nullptr;
  std::size_t gathered_rows = 0;  // of those two, once they are matched
  // Or they may offer an `out`, which takes the result if that has just as many rows.
  std::shared_ptr<const Offer> offer{};

  // If an alltoall's input is not in one piece, each rank's rows of it. None overlaps `out`.
  std::vector<const std::byte*> parts{};

  // What the core has allocated: such a result, a joined rank's zeros, or a copy of the input.
  Allocation owned{};
  DeviceAllocation owned_on_device{};

  bool offer_fits() const { return offer && offer->rows == gathered_rows; }
};

class Request {
 public:
  // Filled in by the caller.
  std::string name;  // empty to be matched by position; the engine makes it the key for matching
  bool grouped = false;
  bool ordered = false;  // a barrier that is matched by position, like any other unnamed request
  bool will_be_awaited = false;  // by a caller, who can then do the work
  Signature signature;
  SmallVector<Operand, 1> operands;  // one for each of signature.tensors
  PerRank<std::int64_t> splits;      // the rows that an alltoall sends to each rank, if uneven
  // The device's work that must end before the operands are touched. Ours ends before `done`.
  std::vector<Device::Event> after;

  // The outcome, to be read once `done`.
  std::atomic<bool> done = false;
  std::optional<Failure> error;
  // It failed in mid-transfer, and the transport or a GPU may yet touch its memory.
  bool abandoned = false;
  PerRank<std::int64_t> received_splits;
  int last_to_join = 0;

  // The engine's own.
  Clock::time_point submitted;
  bool executing = false;
  bool for_joined_rank = false;  // a zero contribution, which no caller submitted

  // Calls `callback` on the thread that completes the request, or at once if one has. It may
  // submit, but not wait.
  void when_done(std::function<void()> callback);
  void complete();

 private:
  SpinLock mutex_;
  std::vector<std::function<void()>> callbacks_;
};

using RequestPtr = std::shared_ptr<Request>;

// Unnamed requests of all kinds share one numbering, so ranks that diverge get an error and not a
// hang. Named ones are prefixed with their kind, as in Horovod.
inline constexpr std::string_view kUnnamed = "noname.";
inline constexpr std::string_view kJoinName = "join.noname";

// A request's name as people are shown it.
std::string label(std::string_view name, Kind kind);

inline std::string label(const Request& request) {
  return label(request.name, request.signature.kind);
}

// Whether its name has a running number, and so will not come again.
inline bool is_numbered(const Request& request) {
  const Kind kind = request.signature.kind;
  return kind == Kind::kMessage || kind == Kind::kBarrier || request.name.starts_with(kUnnamed);
}

}  // namespace hvd
