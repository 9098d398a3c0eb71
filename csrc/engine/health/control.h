// The process's one channel for what no round can carry: that a rank has left, what the others are
// waiting for, and parcels for rank 0. Every thread that has waited a millisecond polls it. Ranks
// here are global.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "common/waiter.h"
#include "common/wire.h"
#include "engine/health/courier.h"
#include "engine/health/status.h"

namespace hvd {

// A process set's number among all that a world has had.
using ContextId = std::uint64_t;

class Control {
 public:
  // That no round of a set can finish after its first `rounds`.
  struct Abort {
    std::uint64_t rounds;
    Failure why;
  };

  enum class Parcel : std::uint8_t { kEvents, kLedger };

  // Both are called from `poll`, on any thread.
  using Addressee = std::function<void(int sender, Parcel kind, ByteView contents)>;
  using Reporter = std::function<Status(ContextId set, std::string_view name)>;

  Control(Transport& transport, Reporter reporter, Addressee addressee);

  void poll();

  // `partners` are the ranks that wait for this one in a set's rounds. They hear at once, and each
  // tells its own as it closes the set. So no rank that is busy elsewhere holds up the news.
  void abort(ContextId set, const Abort& notice, std::span<const int> partners);
  void pass_on(ContextId set, const Abort& notice, std::span<const int> partners);
  // Aborts every set. It is this rank's last message.
  void leave(const std::map<ContextId, std::uint64_t>& rounds, const std::set<int>& partners);

  // This rank has broken off an exchange, so some message may never be received.
  void note_loose_end() { loose_ends_ = true; }
  // Once all have left: whether none of them did that.
  bool ended_cleanly() const { return !loose_ends_; }

  // Why the set's round of this number, counting from 0, can never finish, if a member has said so.
  std::optional<Abort> abort_reason(ContextId set, std::uint64_t round,
                                    std::span<const int> members);
  // Why this rank can tell the others nothing more, if the transport has failed.
  std::optional<Failure> failure();

  // The ranks that are not known to have left, and this one.
  std::vector<int> remaining();

  // Asks `ranks`, this one among them, about a request. Only those that are waiting will answer.
  void ask(ContextId set, std::string_view name, std::span<const int> ranks);
  bool all_have_answered(ContextId set, std::span<const int> ranks);
  Statuses take_statuses(ContextId set);
  // When any rank last asked about the set.
  Clock::time_point last_question(ContextId set);

  // Sends rank 0 a parcel of any length. It has them all by the time that all have left.
  void post(Parcel kind, ByteView contents);
  // Those that this rank has posted, less those that it has received.
  std::int64_t parcel_balance() const { return parcel_balance_; }

  // These poll first. Whether all that this rank has said is on its way, and whether all ranks have
  // left and been heard to, after which the transport holds nothing of this channel's.
  bool delivered();
  bool all_have_left();

 private:
  enum class Topic : std::uint8_t { kAbort, kLeave, kParcel, kQuery, kStatus };

  struct Inquiry {
    std::uint64_t number = 0;
    Statuses statuses;
    Clock::time_point last_question;
  };

  Bytes begin(Topic topic) const;
  Bytes abort_message(ContextId set, const Abort& notice) const;
  void handle(Reader in);
  void take_parcel(int sender, Reader& in);
  void send_status(int asker, Reader& in);
  void note_status(int sender, Reader& in);

  std::mutex mutex_;
  int rank_, size_;
  Reporter reporter_;
  Addressee addressee_;
  Courier courier_;
  std::atomic<bool> loose_ends_ = false;
  std::map<int, std::map<ContextId, std::uint64_t>> departures_;
  // Each with its sender, since sets that share no member may have one id.
  std::multimap<ContextId, std::pair<int, Abort>> aborts_;
  std::map<ContextId, Inquiry> inquiries_;
  std::map<int, Bytes> partial_parcels_;  // by sender
  std::atomic<std::int64_t> parcel_balance_ = 0;
};

}  // namespace hvd
