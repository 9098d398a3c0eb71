// Non-blocking sockets that no child of this process keeps open.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include "common/bytes.h"
#include "common/waiter.h"

namespace hvd::tcp {

struct Endpoint {
  std::string address;  // numeric, IPv4 or IPv6
  std::uint16_t port = 0;
};

// A forked child closes them all. Otherwise a data loader's workers would hide their rank's death.
// Calls throw std::system_error, with ECONNRESET at the end of the stream.
class Socket {
 public:
  Socket() = default;
  Socket(Socket&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  Socket& operator=(Socket&& other) noexcept;
  ~Socket();

  static Socket copy_of(int descriptor);
  static Socket event();  // an eventfd
  // Becomes writable once the attempt is over. A write then tells how it went.
  static Socket dial(const Endpoint& endpoint, Seconds silence);
  // An empty socket if no connection is waiting.
  Socket accept(Seconds silence) const;

  explicit operator bool() const { return descriptor_ >= 0; }
  int descriptor() const { return descriptor_; }

  // How many bytes moved, which may be none.
  std::size_t read(ByteSpan data) const;
  std::size_t write(ByteView first, ByteView second = {}) const;

  // A new socket fails once the other host's kernel has been silent for `silence`. But Linux counts
  // a full receive window as silence, so this lifts the limit for one whose reader may be slow.
  void tolerate_slow_reader() const;

 private:
  template <class Open>
  static Socket make(Open open);
  void configure(Seconds silence) const;

  int descriptor_ = -1;
};

}  // namespace hvd::tcp
