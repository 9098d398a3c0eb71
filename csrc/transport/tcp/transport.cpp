#include "transport/tcp/transport.h"

#include <algorithm>
#include <cerrno>
#include <memory>
#include <string>
#include <system_error>
#include <utility>

#include "common/errors.h"
#include "common/fork.h"

namespace hvd::tcp {
namespace {

using namespace std::chrono_literals;

// For a goodbye that stands behind an abandoned message. Shorter, and the peer takes this rank for
// lost; longer, and a peer that reads nothing holds up the exit.
constexpr auto kLongestGoodbye = 1s;

Operation* operation_of(Transport::Token token) {
  return reinterpret_cast<Operation*>(token);  // NOLINT(performance-no-int-to-ptr)
}

std::string cause_of_loss(int error) {
  switch (error) {
    case ECONNRESET:
    case EPIPE: return "its process has ended, or has left the job. See its output for the cause";
    case ETIMEDOUT:
    case EHOSTUNREACH:
    case ENETUNREACH:
      return "its host does not answer. If that is up, open the firewall between the hosts, or "
             "name a network that joins them with --network-interface or HOROVOD_GLOO_IFACE";
    case ECONNREFUSED:
    case EACCES:
      return "it takes no connection. Its process has ended, or that address leads elsewhere: "
             "then name another with --network-interface or HOROVOD_GLOO_IFACE";
    case EPROTO: return "it sent a malformed message. Install the same hvd on every host";
    default: return "its connection failed: " + std::generic_category().message(error);
  }
}

}  // namespace

TcpTransport::TcpTransport(int rank, Socket listener, std::vector<Line> lines, Seconds silence)
    : Transport(rank, static_cast<int>(lines.size()) - 2),
      requested_(size()),
      switchboard_(rank, std::move(listener), std::move(lines), silence, watch_,
                   [this](int peer, Socket socket) {
                     const std::scoped_lock lock(mutex_);
                     connections_[peer].attach(std::move(socket));
                   }) {}

Transport::Token TcpTransport::send(int channel, int peer, ByteView data) {
  if (data.size() > INT_MAX)
    throw Failure("a message of " + std::to_string(data.size()) + " bytes is too long");
  const std::scoped_lock lock(mutex_);
  if (!requested_[peer]) switchboard_.request(peer);
  requested_[peer] = true;
  return start(peer, {nullptr, channel, {const_cast<std::byte*>(data.data()), data.size()}, false});
}

Transport::Token TcpTransport::receive(int channel, int peer, ByteSpan data) {
  const std::scoped_lock lock(mutex_);
  return start(peer, {nullptr, channel, data, true});
}

std::optional<Transport::Token> TcpTransport::receive_from_any(int channel, ByteSpan data) {
  const std::scoped_lock lock(mutex_);
  for (auto& [peer, connection] : connections_) {
    if (connection.probe(channel)) return start(peer, {nullptr, channel, data, true});
  }
  check_peers();
  return std::nullopt;
}

bool TcpTransport::test(Token& transfer) {
  Operation* operation = operation_of(transfer);
  const std::scoped_lock lock(mutex_);
  if (!operation->done) operation->connection->advance(operation);
  if (operation->done) {
    delete operation;
    return true;
  }
  // The peer may be waiting for a third rank, which waits for another of our transfers.
  for (auto& [peer, connection] : connections_) {
    if (&connection != operation->connection) connection.advance();
  }
  check_peers();
  return false;
}

bool TcpTransport::abandon(Token& transfer, bool /*may_cancel*/) {
  const std::scoped_lock lock(mutex_);
  operation_of(transfer)->connection->abandon(*operation_of(transfer));
  delete operation_of(transfer);
  return true;
}

void TcpTransport::say_goodbye() {
  const std::scoped_lock lock(mutex_);
  watch_.say_goodbye();
  for (auto& [peer, connection] : connections_) connection.say_goodbye();
  const auto has_unsent = [](auto& entry) {
    entry.second.probe(0);  // closing with unread data would discard what is yet to be sent
    return entry.second.has_unsent();
  };
  Backoff backoff;
  while (std::ranges::count_if(connections_, has_unsent) > 0 && backoff.waited() < kLongestGoodbye)
    backoff.pause({});
}

void TcpTransport::close() {
  if (is_forked_child()) return;
  switchboard_.close();
  watch_.close();
  const std::scoped_lock lock(mutex_);
  is_closed_ = true;
  for (auto& [peer, connection] : connections_) connection.attach({});
}

Transport::Token TcpTransport::start(int peer, Operation operation) {
  operation.connection = &connections_[peer];
  auto started = std::make_unique<Operation>(operation);
  operation.connection->start(*started);
  return reinterpret_cast<Token>(started.release());
}

void TcpTransport::check_peers() {
  if (is_closed_) throw Failure(ErrorKind::kPeerLost, "this rank has left the job.");
  for (const auto& [peer, connection] : connections_) {
    if (connection.error() != 0 && !connection.has_heard_goodbye())
      watch_.suspect({peer, connection.error()});
  }
  if (const std::optional<Watch::Loss> loss = watch_.loss()) {
    const int lost = std::clamp(loss->rank, 0, size() - 1);
    throw Failure(ErrorKind::kPeerLost, "rank " + std::to_string(lost) + " at " +
                                            switchboard_.endpoint(lost).address +
                                            " was lost: " + cause_of_loss(loss->error) + ".");
  }
}

}  // namespace hvd::tcp
