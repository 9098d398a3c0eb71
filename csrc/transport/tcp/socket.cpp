#include "transport/tcp/socket.h"

#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <memory>
#include <mutex>
#include <set>
#include <system_error>

namespace hvd::tcp {
namespace {

struct OpenSockets {
  std::mutex mutex;
  std::set<int> descriptors;
};

// Never destroyed, since sockets serve exit handlers.
OpenSockets& open_sockets() {
  static auto* const sockets = [] {
    pthread_atfork([] { open_sockets().mutex.lock(); }, [] { open_sockets().mutex.unlock(); },
                   [] {
                     for (const int descriptor : open_sockets().descriptors) close(descriptor);
                     open_sockets().descriptors.clear();
                     open_sockets().mutex.unlock();
                   });
    return new OpenSockets;
  }();
  return *sockets;
}

[[noreturn]] void fail(int error) { throw std::system_error(error, std::generic_category()); }

std::size_t bytes_moved(ssize_t result) {
  if (result < 0 && errno != EAGAIN && errno != EINTR) fail(errno);
  return std::max<ssize_t>(result, 0);
}

void set_option(int descriptor, int level, int name, int value) {
  setsockopt(descriptor, level, name, &value, sizeof value);
}

}  // namespace

template <class Open>
Socket Socket::make(Open open) {
  Socket made;
  const std::scoped_lock lock(open_sockets().mutex);
  made.descriptor_ = open();
  if (made) {
    open_sockets().descriptors.insert(made.descriptor_);
  } else {
    bytes_moved(-1);
  }
  return made;
}

Socket& Socket::operator=(Socket&& other) noexcept {
  Socket dropped(std::move(other));
  std::swap(descriptor_, dropped.descriptor_);
  return *this;
}

Socket::~Socket() {
  if (descriptor_ < 0) return;
  const std::scoped_lock lock(open_sockets().mutex);
  if (open_sockets().descriptors.erase(descriptor_) != 0) close(descriptor_);
}

Socket Socket::copy_of(int descriptor) {
  fcntl(descriptor, F_SETFL, O_NONBLOCK);
  return make([&] { return fcntl(descriptor, F_DUPFD_CLOEXEC, 0); });
}

Socket Socket::event() {
  return make([] { return eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC); });
}

Socket Socket::dial(const Endpoint& endpoint, Seconds silence) {
  addrinfo hints{};
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  const std::string port = std::to_string(endpoint.port);
  if (getaddrinfo(endpoint.address.c_str(), port.c_str(), &hints, &found) != 0) fail(EINVAL);
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> target(found, freeaddrinfo);
  Socket made = make(
      [&] { return socket(target->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
  made.configure(silence);
  if (connect(made.descriptor_, target->ai_addr, target->ai_addrlen) != 0 && errno != EINPROGRESS)
    fail(errno);
  return made;
}

Socket Socket::accept(Seconds silence) const {
  Socket made =
      make([&] { return accept4(descriptor_, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
  if (made) made.configure(silence);
  return made;
}

std::size_t Socket::read(ByteSpan data) const {
  const ssize_t result = recv(descriptor_, data.data(), data.size(), 0);
  if (result == 0) fail(ECONNRESET);
  return bytes_moved(result);
}

std::size_t Socket::write(ByteView first, ByteView second) const {
  std::array parts{iovec{const_cast<std::byte*>(first.data()), first.size()},
                   iovec{const_cast<std::byte*>(second.data()), second.size()}};
  msghdr message{};
  message.msg_iov = parts.data();
  message.msg_iovlen = parts.size();
  return bytes_moved(sendmsg(descriptor_, &message, MSG_NOSIGNAL));
}

void Socket::tolerate_slow_reader() const {
  set_option(descriptor_, IPPROTO_TCP, TCP_USER_TIMEOUT, 0);
}

void Socket::configure(Seconds silence) const {
  // The kernel probes at most once a second. With less, one dropped packet would lose a rank.
  constexpr double kShortestSilence = 3;
  constexpr double kLongestSilence = 86'400;  // within what the options take
  constexpr int kProbes = 6;
  const double seconds = std::clamp(silence.count(), kShortestSilence, kLongestSilence);
  const int interval = std::max(1, static_cast<int>(seconds / kProbes));
  set_option(descriptor_, IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(descriptor_, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(descriptor_, IPPROTO_TCP, TCP_KEEPIDLE, interval);
  set_option(descriptor_, IPPROTO_TCP, TCP_KEEPINTVL, interval);
  set_option(descriptor_, IPPROTO_TCP, TCP_USER_TIMEOUT, static_cast<int>(1000 * seconds));
}

}  // namespace hvd::tcp
