// Reading and writing the memory of another process on this host, in one copy.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>

#include "common/bytes.h"

namespace hvd {

// Where some bytes lie in some process. It is passed between processes as it is.
class PeerMemory {
 public:
  explicit PeerMemory(const std::byte* own);

  // These take less than 2 GiB, and return false if the kernel refuses, as it does in many
  // containers. The destination may then hold anything.
  bool read(std::size_t offset, ByteSpan into) const;
  bool write(std::size_t offset, ByteView from) const;

 private:
  std::byte* data_;
  pid_t process_;
  // A random number and its address. From another container, the id may name another process.
  std::uint64_t proof_;
  const std::uint64_t* proof_at_;
};

}  // namespace hvd
