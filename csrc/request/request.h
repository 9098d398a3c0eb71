// One call of a collective on one rank.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "common/bytes.h"
#include "common/waiter.h"
#include "device/current.h"
#include "request/signature.h"

namespace hvd {

// One tensor's memory. The caller keeps it alive, and leaves it alone, until the request is done.
struct Operand {
  const std::byte* in = nullptr;
  std::byte* out = nullptr;  // may be `in`; null for allgather and alltoall

  // The result of those two, whose length is not known when they are submitted.
  Allocation gathered{};
  std::size_t gathered_rows = 0;
  DeviceAllocation gathered_on_device{};  // in place of `gathered`
};

struct Request {
  // Filled in by the caller.
  std::string name;  // empty to be matched by position; the engine makes it the key for matching
  bool grouped = false;
  bool will_be_awaited = false;  // by a caller, who can then do the work
  Signature signature;
  std::vector<Operand> operands;     // one for each of signature.tensors
  std::vector<std::int64_t> splits;  // the rows that an alltoall sends to each rank, if uneven
  // The device's work that must end before the operands are touched. Ours ends before `done`.
  std::vector<Device::Event> after;
  // Called once the request is done, on whichever thread did it. It may submit, but not wait.
  std::function<void()> on_done;

  // The outcome, to be read once `done`.
  std::atomic<bool> done = false;
  std::string error;       // empty on success
  bool objected = false;   // the error is in what the ranks asked for, and no rank is lost
  bool abandoned = false;  // it failed in mid-transfer, and MPI or a GPU may yet touch its memory
  std::vector<std::int64_t> received_splits;
  int last_to_join = 0;

  // The engine's own.
  Clock::time_point submitted;
  bool executing = false;
  bool for_joined_rank = false;  // a zero contribution, which no caller submitted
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

}  // namespace hvd
