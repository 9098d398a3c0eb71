// Ordered, non-blocking transfers among some ranks.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "common/bytes.h"
#include "transport/transport.h"

namespace hvd {

class Channel;

// One send or receive in flight. A default-constructed one is done. It must not outlive its
// channel.
class Transfer {
 public:
  Transfer() = default;
  Transfer(Transfer&& other) noexcept { *this = std::move(other); }
  Transfer& operator=(Transfer&& other) noexcept;
  ~Transfer() { abandon(); }

  // Also what makes the transport move. Throws Failure.
  bool done();
  int peer() const { return peer_; }

 private:
  friend class Channel;
  Transfer(Channel* channel, Transport::Token token, int peer, bool receives);
  void abandon() noexcept;

  Channel* channel_ = nullptr;  // null once done
  Transport::Token token_ = 0;
  int peer_ = 0;
  bool receives_ = false;
};

// One channel of a transport, which must outlive it. Peers are positions in `members`. For one
// thread at a time.
class Channel {
 public:
  Channel(Transport& transport, int id, std::vector<int> members)
      : transport_(transport), id_(id), members_(std::move(members)) {}

  // Empty data is not sent, so both ends must know when it is.
  Transfer send(int peer, ByteView data);
  Transfer receive(int peer, ByteSpan data);
  // Starts on a message that has begun to arrive, if there is one. Its `peer` means nothing.
  std::optional<Transfer> receive_from_any(ByteSpan data);

  // False if the transport may still touch the memory of some transfer, abandoned ones included.
  bool quiet() const { return in_flight_ == 0; }
  std::span<const int> members() const { return members_; }
  std::uint64_t bytes_sent() const { return bytes_sent_; }

 private:
  friend class Transfer;

  Transport& transport_;
  int id_;
  std::vector<int> members_;
  int in_flight_ = 0;
  std::uint64_t bytes_sent_ = 0;
};

}  // namespace hvd
