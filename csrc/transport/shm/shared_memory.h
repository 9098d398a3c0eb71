// The memory that the ranks of one host share, and how it is laid out.
#pragma once

#include <cstddef>

#include "common/bytes.h"

namespace hvd {

// A mapping of a file.
class SharedMemory {
 public:
  // Throws std::system_error.
  SharedMemory(int descriptor, std::size_t bytes);
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory();

  std::byte* data() const { return bytes_.data(); }
  std::size_t size() const { return bytes_.size(); }

 private:
  ByteSpan bytes_;
};

// Each rank has one part: its barrier counter, its inboxes, and its two slots of the shared-memory
// buffer.
struct SharedLayout {
  std::size_t inboxes;
  std::size_t slot_bytes;

  std::size_t part_bytes() const;
  std::size_t counter(int rank) const { return rank * part_bytes(); }
  std::size_t inbox(int rank, std::size_t index) const;
  std::size_t slots(int rank) const;
};

}  // namespace hvd
