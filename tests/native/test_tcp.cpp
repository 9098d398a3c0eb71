// The promises of `Transport`, where many channels share one stream.
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <list>

#include "tcp_transports.h"
#include "tests.h"
#include "transport/channel.h"
#include "transport/tcp/connection.h"

namespace hvd::tests {
namespace {

constexpr int kChannels = 4;

struct Message {
  int channel;
  Bytes sent, received;
  Transfer sending{}, receiving{};
};

// The channels are read in another order than they were written. The last is given up halfway.
void test_channels(Random& random) {
  const auto transports = tcp_transports(2);
  std::vector<Channel> near, far;
  for (int id = 0; id < kChannels; ++id) {
    near.emplace_back(*transports[0], id, std::vector{0, 1});
    far.emplace_back(*transports[1], id, std::vector{0, 1});
  }
  std::list<Message> messages;
  for (int count = 0; count < 40; ++count) {
    Bytes data(1 + random.below(std::size_t{1} << random.below(23)), std::byte(count));
    data.back() = std::byte(random());
    const std::size_t room = data.size() + random.below(2);
    Message& message = messages.emplace_back(random.below(kChannels), std::move(data), Bytes(room));
    message.sending = near[message.channel].send(1, message.sent);
  }
  Bytes room(1);
  Transfer idle = near[0].receive(1, room);  // testing it moves the sends
  const auto step = [&](Message& message) {
    idle.done();
    return message.receiving.done();
  };
  for (Message& message : messages) {
    if (message.channel != kChannels - 1) continue;
    message.receiving = far[message.channel].receive(0, message.received);
    for (int steps = random.below(20); steps > 0; --steps) step(message);
    message.receiving = {};
    message.sending = {};
    message.sent = Bytes();  // the sanitizer sees any further use
    message.received = Bytes();
    break;
  }
  check(far.back().quiet());
  for (int channel = kChannels - 2; channel >= 0; --channel) {
    for (Message& message : messages) {
      if (message.channel != channel) continue;
      std::optional<Transfer> found;
      while (channel == 1 && !(found = far[channel].receive_from_any(message.received)))
        idle.done();
      message.receiving = found ? std::move(*found) : far[channel].receive(0, message.received);
      while (!step(message)) {
      }
      message.received.resize(message.sent.size());
      check(message.received == message.sent);
    }
  }
}

void test_malformed_frames() {
  for (const std::array<int, 2> header : {std::array{-1, 4}, {0, -4}, {0, 9}}) {
    std::array<int, 2> ends{};
    check(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0);
    tcp::Connection connection;
    connection.attach(tcp::Socket::copy_of(ends[0]));
    Bytes room(8);
    tcp::Operation receive{&connection, 0, room, true};
    connection.start(receive);
    check(write(ends[1], header.data(), sizeof header) == sizeof header);
    connection.advance(&receive);
    check(!receive.done && connection.error() == EPROTO);
    for (const int end : ends) close(end);
  }
}

}  // namespace

void test_tcp(unsigned seed) {
  Random random(seed);
  test_channels(random);
  test_malformed_frames();
}

}  // namespace hvd::tests
