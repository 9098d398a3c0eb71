#include "transport/shm/buffer.h"

#include <utility>

namespace hvd {

ShmBuffer::ShmBuffer(std::shared_ptr<SharedMemory> memory, SharedLayout layout,
                     std::vector<int> members, int rank, Waiter& waiter)
    : memory_(std::move(memory)),
      first_counter_(memory_->data() + layout.counter(0)),
      stride_(layout.part_bytes()),
      host_slots_{{}, layout.slot_bytes},
      members_(std::move(members)),
      rank_(rank),
      waiter_(&waiter) {
  for (int i = 0; i < size(); ++i) host_slots_.first.push_back(memory_->data() + layout.slots(i));
}

std::uint64_t ShmBuffer::arrive() {
  counters(rank_).barriers.store(++barriers_, std::memory_order_release);
  return barriers_;
}

void ShmBuffer::await(int rank, std::uint64_t arrival) {
  waiter_->until([&] { return counters(rank).barriers.load(std::memory_order_acquire) >= arrival; },
                 members_[rank]);
}

void ShmBuffer::await_all(std::uint64_t arrival) {
  for (int peer = 0; peer < size(); ++peer) {
    if (peer != rank_) await(peer, arrival);
  }
}

bool ShmBuffer::abort() {
  counters(rank_).aborted = true;
  // A write takes milliseconds, unless its process has been stopped or killed.
  constexpr std::chrono::seconds kPatience(1);
  Backoff backoff;
  for (int peer = 0; peer < size(); ++peer) {
    while (counters(peer).writes_to == rank_ + 1) {
      if (backoff.waited() > kPatience) return false;
      backoff.pause({});
    }
  }
  return true;
}

bool ShmBuffer::all_have_left() const {
  for (int rank = 0; rank < size(); ++rank) {
    if (!counters(rank).left) return false;
  }
  return true;
}

}  // namespace hvd
