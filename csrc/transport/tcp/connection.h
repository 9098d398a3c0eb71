// All the channels between two ranks, on one stream.
//
// A message travels behind its channel and length, and is read straight into its receive. One that
// has no receive yet stays in the kernel, which holds its sender back. It is copied aside only when
// something behind it is wanted.
//
// A connection for each channel would need no matching, but a rank with many process sets would
// hold thousands.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>

#include "common/bytes.h"
#include "common/waiter.h"
#include "transport/tcp/socket.h"

namespace hvd::tcp {

class Connection;

// A send or a receive.
struct Operation {
  Connection* connection;
  int channel;
  ByteSpan data;
  bool receives;
  bool done = false;
};

// For one thread at a time. Operations may start before there is a socket.
class Connection {
 public:
  void attach(Socket socket);

  void start(Operation& operation);
  // Forgets it and its memory. The rest of a message that has begun still crosses the stream.
  void abandon(Operation& operation);

  // Moves what the operations have room or data for. With `awaited`, also what stands in its way.
  void advance(const Operation* awaited = nullptr);
  // Whether a message has begun to arrive on `channel`, where no receive is pending.
  bool probe(int channel);

  // The end of the stream that follows is no loss.
  void say_goodbye();
  bool has_unsent() const { return socket_ && !outbox_.empty(); }

  // The errno with which the stream has failed, if it has.
  int error() const { return error_; }
  bool has_heard_goodbye() const { return has_heard_goodbye_; }

 private:
  struct Header {
    std::int32_t channel;
    std::int32_t length;  // zero for a goodbye
  };

  struct Outgoing {
    Header header;
    Operation* operation;  // null if there is none to complete
    ByteView rest;
    std::size_t header_sent = 0;
    Bytes kept{};  // `rest`, once abandoned
  };

  // A small message arrives with its header in one read. A large one's first bytes cost a copy.
  static constexpr std::size_t kStagingBytes = std::size_t{16} << 10;

  template <class Work>
  void attempt(Work work);
  void write();
  template <class MaySetAside>
  void read(bool probes, const MaySetAside& may_set_aside);
  std::optional<Header> next_header();
  void begin_message(const Header& header, Operation* receive);
  bool finish_message();
  void take_early(Operation& receive, std::multimap<int, Bytes>::iterator early);
  ByteView staged() const { return ByteView(staging_).subspan(consumed_, filled_ - consumed_); }

  Socket socket_;
  int error_ = 0;
  bool has_heard_goodbye_ = false;
  std::deque<Outgoing> outbox_;

  std::multimap<int, Operation*> receives_;  // by channel, in order, until their messages begin
  std::multimap<int, Bytes> early_;          // likewise, the messages that came before theirs
  std::optional<Clock::time_point> parked_since_;  // of the message at the front
  // The message that is arriving:
  ByteSpan rest_;
  Operation* filling_ = nullptr;
  Bytes unwanted_;

  std::array<std::byte, kStagingBytes> staging_;
  std::size_t consumed_ = 0, filled_ = 0;
};

}  // namespace hvd::tcp
