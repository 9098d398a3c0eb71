#include "transport/shm/shared_memory.h"

#include <sys/mman.h>

#include <cerrno>
#include <system_error>

#include "transport/shm/link.h"

namespace hvd {
namespace {

constexpr std::size_t kCounterBytes = 2 * kCacheLine;  // CPUs fetch lines in pairs
constexpr std::size_t kPage = 4096;

// Large tensors start near the start of a page. A copy slows down if its two ends lie at nearly the
// same place in theirs, so slots start in the middle.
std::size_t slots_offset(const SharedLayout& layout) {
  return round_up(kCounterBytes + (layout.inboxes * kMailboxBytes), kPage) + (kPage / 2);
}

}  // namespace

SharedMemory::SharedMemory(int descriptor, std::size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (memory == MAP_FAILED) throw std::system_error(errno, std::generic_category());
  madvise(memory, bytes, MADV_DONTFORK);  // a data loader's workers have no business here
  bytes_ = {static_cast<std::byte*>(memory), bytes};
}

SharedMemory::~SharedMemory() { munmap(bytes_.data(), bytes_.size()); }

std::size_t SharedLayout::part_bytes() const {
  return round_up(slots_offset(*this) + (2 * slot_bytes), kPage);
}

std::size_t SharedLayout::inbox(int rank, std::size_t index) const {
  return counter(rank) + kCounterBytes + (index * kMailboxBytes);
}

std::size_t SharedLayout::slots(int rank) const { return counter(rank) + slots_offset(*this); }

}  // namespace hvd
