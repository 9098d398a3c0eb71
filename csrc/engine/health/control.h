// The process's one channel for what no round can carry: that a rank has left, and what the others
// are waiting for. Every thread that has waited a millisecond polls it. Ranks here are global.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/wire.h"
#include "engine/health/status.h"
#include "transport/channel.h"

namespace hvd {

// A process set's number among all that a world has had.
using ContextId = std::uint64_t;

class Control {
 public:
  static constexpr int kChannel = 0;

  // Called from `poll`, on any thread.
  using Reporter = std::function<Status(ContextId set, std::string_view name)>;

  Control(Transport& transport, Reporter reporter);

  void poll();

  // Tells `ranks` that this one will take part in no round of the set after its first `rounds`.
  void abort(ContextId set, std::uint64_t rounds, std::span<const int> ranks, const Failure& why);
  // The same for every set. It is this rank's last message.
  void leave(const std::map<ContextId, std::uint64_t>& rounds);

  // This rank has broken off an exchange, so some message may never be received.
  void note_loose_end() { loose_ends_ = true; }
  // Once all have left: whether none of them did that.
  bool ended_cleanly() const { return !loose_ends_; }

  // Why the set's round of this number, counting from 0, can never finish, if a member has said so.
  std::optional<Failure> abort_reason(ContextId set, std::uint64_t round,
                                      std::span<const int> members);

  // The ranks that have not left, and this one.
  std::vector<int> remaining();

  // Asks `ranks`, this one among them, about a request. Only those that are waiting will answer.
  void ask(ContextId set, std::string_view name, std::span<const int> ranks);
  bool all_have_answered(ContextId set, std::span<const int> ranks);
  Statuses take_statuses(ContextId set);

  // These poll first. Whether all that this rank has said is on its way, and whether all ranks have
  // left and been heard to, after which the transport holds nothing of this channel's.
  bool delivered();
  bool all_have_left();

 private:
  enum class Topic : std::uint8_t { kAbort, kLeave, kQuery, kStatus };

  struct Outgoing {
    Bytes message;
    std::vector<Transfer> transfers;
  };
  struct Abort {
    std::uint64_t rounds;
    Failure why;
  };
  struct Inquiry {
    std::uint64_t number = 0;
    Statuses statuses;
  };

  Bytes begin(Topic topic) const;
  void send(Bytes message, std::span<const int> ranks);
  void handle(Reader in);
  void send_status(int asker, Reader& in);
  void note_status(int sender, Reader& in);

  std::mutex mutex_;
  int rank_, size_;
  Reporter reporter_;
  Channel channel_;
  Bytes inbox_;
  std::optional<Transfer> receiving_;
  bool left_ = false;
  std::atomic<bool> loose_ends_ = false;
  std::list<Outgoing> outgoing_;
  std::map<int, std::map<ContextId, std::uint64_t>> departures_;
  std::map<ContextId, Abort> aborts_;
  std::map<ContextId, Inquiry> inquiries_;
};

}  // namespace hvd
