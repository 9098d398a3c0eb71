#include "tcp_transports.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include "tests.h"
#include "transport/tcp/transport.h"

namespace hvd::tests {

std::vector<std::shared_ptr<Transport>> tcp_transports(int size) {
  std::vector<tcp::Socket> listeners;
  std::vector<tcp::Endpoint> endpoints;
  for (int rank = 0; rank < size; ++rank) {
    sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
    auto* const any = reinterpret_cast<sockaddr*>(&address);
    socklen_t length = sizeof address;
    const int listener = socket(AF_INET, SOCK_STREAM, 0);
    check(bind(listener, any, length) == 0 && listen(listener, SOMAXCONN) == 0);
    getsockname(listener, any, &length);
    listeners.push_back(tcp::Socket::copy_of(listener));
    close(listener);
    endpoints.push_back({"127.0.0.1", ntohs(address.sin_port)});
  }
  std::vector<std::shared_ptr<Transport>> transports;
  for (int rank = 0; rank < size; ++rank) {
    std::vector<tcp::Line> lines;
    const auto add_line = [&](int peer) {
      lines.push_back({endpoints[peer], {std::byte(rank)}, {std::byte(peer)}});
    };
    for (int peer = 0; peer < size; ++peer) add_line(peer);
    add_line((rank + 1) % size);
    add_line((rank + size - 1) % size);
    transports.push_back(
        std::make_shared<tcp::TcpTransport>(rank, std::move(listeners[rank]), lines, Seconds(30)));
  }
  return transports;
}

}  // namespace hvd::tests
