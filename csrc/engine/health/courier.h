// Carries short messages among the ranks of a world, and knows when the last has arrived.
//
// A transport may keep a socket for each peer that it has talked to. So news for all ranks is
// relayed along a tree, in which each has few peers. A rank relays only while it polls, and one
// that cannot wait for that is told directly. For one thread at a time.
//
// Cost of news for all: n - 1 messages, of which no rank sends more than log2(n) + 1.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "common/wire.h"
#include "transport/channel.h"

namespace hvd {

class Courier {
 public:
  static constexpr int kChannel = 0;
  // Holds a question with the longest name, and a departure from the most process sets.
  static constexpr std::size_t kLongestMessage = std::size_t{64} << 10;

  using Recipient = std::function<void(Reader message)>;

  Courier(Transport& transport, Recipient recipient);

  // Hands over, and relays, what has arrived.
  void poll();

  void tell(ByteView message, std::span<const int> ranks);
  void tell_all(ByteView message);
  // `tell_all`, with this rank's last message. From then on it only relays.
  void tell_all_finally(ByteView message);

  // Whether all that this rank has sent is on its way.
  bool delivered() const { return outgoing_.empty(); }
  // Whether all ranks have had their last word, and the transport holds nothing of this one's.
  bool finished() const { return has_left_ && delivered() && !expects_more(); }

  // The transport's first failure, after which nothing is sent or received. No call throws it.
  const std::optional<Failure>& failure() const { return failure_; }

 private:
  enum class Route : std::uint8_t { kDirect, kRelayed, kRelayedLast };

  struct Outgoing {
    Bytes packet;
    std::vector<Transfer> transfers;
  };

  bool expects_more() const { return last_words_ < size_ - 1 || heard_ < due_; }
  void send(Route route, ByteView contents, std::span<const int> ranks, int except);
  void open(Reader packet);
  template <class Work>
  void attempt(Work work);

  int rank_, size_;
  std::vector<int> branches_;  // this rank's neighbours in the tree
  Recipient recipient_;
  Channel channel_;
  Bytes inbox_;
  std::optional<Transfer> receiving_;
  std::list<Outgoing> outgoing_;
  std::optional<Failure> failure_;

  // A last message may overtake direct ones, so it says how many each rank was sent.
  std::map<int, std::uint64_t> told_;
  std::uint64_t heard_ = 0, due_ = 0;
  int last_words_ = 0;
  bool has_left_ = false;
};

}  // namespace hvd
