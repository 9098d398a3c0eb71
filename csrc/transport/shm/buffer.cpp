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

void ShmBuffer::barrier() {
  counters(rank_).barriers.store(++barriers_, std::memory_order_release);
  for (int peer = 0; peer < size(); ++peer) {
    if (peer == rank_) continue;
    waiter_->until(
        [&] { return counters(peer).barriers.load(std::memory_order_acquire) >= barriers_; },
        members_[peer]);
  }
}

bool ShmBuffer::all_have_left() const {
  for (int rank = 0; rank < size(); ++rank) {
    if (!counters(rank).left) return false;
  }
  return true;
}

}  // namespace hvd
