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
  void barrier();

  // Whether to try PeerMemory. All ranks must stop at the same step.
  bool may_read_peers() const { return may_read_peers_; }
  void stop_reading_peers() { may_read_peers_ = false; }
  // The collectives that it has served.
  std::uint64_t direct_reads() const { return direct_reads_; }
  void count_direct_read() { ++direct_reads_; }

  // Says that this rank's tensors are its caller's again.
  void abort() { counters(rank_).aborted = true; }
  bool has_aborted(int rank) const { return counters(rank).aborted; }

  // Says that this rank has let go of the others' device slots.
  void leave() { counters(rank_).left = true; }
  bool all_have_left() const;

 private:
  struct Counters {
    std::atomic<std::uint64_t> barriers;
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
  std::uint64_t barriers_ = 0, steps_ = 0, direct_reads_ = 0;
  bool may_read_peers_ = true;
};

}  // namespace hvd
