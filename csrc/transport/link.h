// Messages of any length between two ranks, in order, without blocking.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>

#include "common/bytes.h"
#include "transport/channel.h"

namespace hvd {

class Link {
 public:
  // Refusing longer ones keeps a corrupt length from taking all memory.
  static constexpr std::size_t kLongestMessage = std::size_t{1} << 30;

  virtual ~Link() = default;

  // Call with the same message until it returns true.
  virtual bool send(ByteView message) = 0;

  // The next message, aligned to 8 bytes, once all of it is here. It stays the next until `pop`.
  virtual std::optional<ByteView> peek() = 0;
  virtual void pop() = 0;

  // Takes back from the transport whatever can be.
  virtual void close() {}
};

std::unique_ptr<Link> channel_link(Channel& channel, int peer);

}  // namespace hvd
