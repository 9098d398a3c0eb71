// The transport of a process that is a job on its own, and so has nobody to send to.
#pragma once

#include <climits>
#include <stdexcept>

#include "transport/transport.h"

namespace hvd {

class SingleTransport final : public Transport {
 public:
  SingleTransport() : Transport(0, 1) {}

  int highest_channel() const override { return INT_MAX; }
  Token send(int, int, ByteView) override { no_peer(); }
  Token receive(int, int, ByteSpan) override { no_peer(); }
  std::optional<Token> receive_from_any(int, ByteSpan) override { return std::nullopt; }
  bool test(Token&) override { no_peer(); }
  bool abandon(Token&, bool) override { no_peer(); }
  void abort(int) override {}

 private:
  [[noreturn]] static void no_peer() { throw std::logic_error("a transfer in a job of one"); }
};

}  // namespace hvd
