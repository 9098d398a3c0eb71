// All that the core asks of a network. An implementation is a folder beside this file.
//
// It is a few calls on numbered channels, and Channel keeps the books of transfers for all. Shared
// memory is no transport: its algorithms sum straight out of each other's slots, which sends and
// receives cannot express.
#pragma once

#include <cstdint>
#include <optional>

#include "common/bytes.h"

namespace hvd {

// Messages among the ranks of a world, on numbered channels. Thread-safe, and no call blocks.
//
// Between two ranks, a channel keeps its messages in order, and one that nobody reads holds up no
// other. A receive takes one message, which may be shorter than its buffer. Messages are not empty,
// and hold less than 2 GiB. A lost peer is a Failure of kind kPeerLost, thrown by any call.
class Transport {
 public:
  // A transfer in flight. Its memory is the transport's until `test` has returned true.
  using Token = std::uintptr_t;

  Transport(int rank, int size) : rank_(rank), size_(size) {}
  virtual ~Transport() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }
  virtual int highest_channel() const = 0;

  virtual Token send(int channel, int peer, ByteView data) = 0;
  virtual Token receive(int channel, int peer, ByteSpan data) = 0;
  // Starts on a message that has begun to arrive, if there is one. Only one thread at a time may
  // receive on that channel.
  virtual std::optional<Token> receive_from_any(int channel, ByteSpan data) = 0;
  // Whether the transfer is done. Nothing need move between two calls of this.
  virtual bool test(Token& transfer) = 0;
  // Gives up on a transfer. False if its memory stays the transport's for good. `may_cancel` is for
  // a receive whose message need not have begun.
  virtual bool abandon(Token& transfer, bool may_cancel) = 0;

  // Every rank has left, so the end of this process is no loss to the others. It may wait briefly.
  virtual void say_goodbye() {}
  // False once the program has shut down the library beneath.
  virtual bool is_open() const { return true; }
  // Ends the other processes of the job. This one is about to exit.
  virtual void abort(int status) = 0;

 private:
  int rank_, size_;
};

}  // namespace hvd
