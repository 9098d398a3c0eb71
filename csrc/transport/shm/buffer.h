// Where the ranks of one host post data for each other, in lock step.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "common/waiter.h"
#include "transport/shm/shared_memory.h"

namespace hvd {

// Each rank's two slots, one after the other.
struct Slots {
  std::vector<std::byte*> first;
  std::size_t bytes = 0;  // of one slot

  std::byte* at(int rank, std::size_t side) const { return first[rank] + (side * bytes); }

  // A slot divided among `count` receivers, in whole cache lines.
  std::size_t cell_bytes(std::size_t count) const {
    return bytes / count / kCacheLine * kCacheLine;
  }
};

// A step is: `next_step`, write, `barrier`, read. Each rank has a slot on either side of the
// shared-memory buffer, and nobody can be two steps ahead, so a step needs no closing barrier.
// A step may arrive several times; before it ends, it must await all ranks' first arrival.
// Ranks here are local ranks.
class ShmBuffer {
 public:
  // `members` are the ranks by which the waiter knows the local ones.
  ShmBuffer(std::shared_ptr<SharedMemory> memory, SharedLayout layout, std::vector<int> members,
            int rank, Waiter& waiter);

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(members_.size()); }

  // The slots in the host's shared memory, and all of that memory. A device has slots of its own.
  const Slots& host_slots() const { return host_slots_; }
  ByteSpan pages() const { return {memory_->data(), memory_->size()}; }

  void next_step() { ++steps_; }
  std::size_t side() const { return steps_ % 2; }

  // Alternates between uses of a side. Writing is about twice as fast where the writer was the last
  // to read, so data that goes one way through a cell does well to come back the other way.
  bool returning() const { return steps_ / 2 % 2 != 0; }

  // A barrier, after which all that was written before it can be read.
  void barrier() { await_all(arrive()); }
  // Its halves. Every rank arrives equally often, and each time gets the same number.
  std::uint64_t arrive();
  void await(int rank, std::uint64_t arrival);
  void await_all(std::uint64_t arrival);

  // Says that this rank's tensors are its caller's again. False if a neighbour may yet write them.
  bool abort();
  bool has_aborted(int rank) const { return counters(rank).aborted; }

  // Calls `write`, which writes the tensors of `rank`, unless that has aborted.
  template <class Write>
  void write_unless_aborted(int rank, Write write) {
    // Each side sets its flag and then reads the other's, so at least one of them sees both.
    counters(rank_).writes_to = rank + 1;
    if (!has_aborted(rank)) write();
    counters(rank_).writes_to = 0;
  }

  // Says that this rank has let go of the others' device slots.
  void leave() { counters(rank_).left = true; }
  bool all_have_left() const;

 private:
  struct Counters {
    std::atomic<std::uint64_t> barriers;
    std::atomic<int> writes_to;  // a rank plus one, or 0
    std::atomic<bool> aborted, left;
  };

  Counters& counters(int rank) const {
    return *reinterpret_cast<Counters*>(first_counter_ + (rank * stride_));
  }

  std::shared_ptr<SharedMemory> memory_;
  std::byte* first_counter_;
  std::size_t stride_;
  Slots host_slots_;
  std::vector<int> members_;
  int rank_;
  Waiter* waiter_;
  std::uint64_t barriers_ = 0, steps_ = 0;
};

}  // namespace hvd
