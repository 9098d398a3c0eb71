// Ordered, non-blocking transfers over MPI among some ranks.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "common/bytes.h"
#include "transport/mpi/library.h"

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

  // Also what makes MPI progress.
  bool done();
  int peer() const { return peer_; }

 private:
  friend class Channel;
  Transfer(Channel* channel, mpi::Handle request, int peer, bool receives);
  void abandon() noexcept;

  Channel* channel_ = nullptr;  // null once done
  mpi::Handle request_ = 0;
  int peer_ = 0;
  bool receives_ = false;
};

// One tag of a communicator. Peers are positions in `members`. For one thread at a time.
class Channel {
 public:
  Channel(mpi::Handle comm, int tag, std::vector<int> members)
      : comm_(comm), tag_(tag), members_(std::move(members)) {}

  // Empty data is not sent, so both ends must know when it is.
  Transfer send(int peer, ByteView data);
  Transfer receive(int peer, ByteSpan data);
  // Starts on a message that has begun to arrive, if there is one. Its `peer` means nothing.
  std::optional<Transfer> receive_from_any(ByteSpan data);

  // False if MPI may still touch the memory of some transfer, abandoned ones included.
  bool quiet() const { return in_flight_ == 0; }
  std::uint64_t bytes_sent() const { return bytes_sent_; }

 private:
  friend class Transfer;

  mpi::Handle comm_;
  int tag_;
  std::vector<int> members_;
  int in_flight_ = 0;
  std::uint64_t bytes_sent_ = 0;
};

}  // namespace hvd
