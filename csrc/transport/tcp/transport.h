// TCP as a transport: a connection to each peer that this rank talks to, made at first use.
//
// The threads that wait move the data. Once any rank is lost, every wait fails.
#pragma once

#include <climits>
#include <map>
#include <mutex>
#include <vector>

#include "transport/tcp/connection.h"
#include "transport/tcp/switchboard.h"
#include "transport/tcp/watch.h"
#include "transport/transport.h"

namespace hvd::tcp {

class TcpTransport final : public Transport {
 public:
  // For the exchanges that come before there is a world.
  static constexpr int kBootstrapChannel = INT_MAX;

  // A host that is silent for `silence` is lost.
  TcpTransport(int rank, Socket listener, std::vector<Line> lines, Seconds silence);

  int highest_channel() const override { return kBootstrapChannel - 1; }
  Token send(int channel, int peer, ByteView data) override;
  Token receive(int channel, int peer, ByteSpan data) override;
  std::optional<Token> receive_from_any(int channel, ByteSpan data) override;
  bool test(Token& transfer) override;
  bool abandon(Token& transfer, bool may_cancel) override;
  void say_goodbye() override;
  void abort(int /*status*/) override {}  // the others will find this rank lost

  // Hangs up. Without a goodbye first, the others find this rank lost.
  void close();

 private:
  Token start(int peer, Operation operation);
  void check_peers();

  std::mutex mutex_;
  std::map<int, Connection> connections_;
  std::vector<bool> requested_;
  bool is_closed_ = false;
  Watch watch_;
  Switchboard switchboard_;  // last, since its thread uses the rest
};

}  // namespace hvd::tcp
