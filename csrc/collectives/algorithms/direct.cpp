#include "collectives/algorithms/direct.h"

#include <algorithm>
#include <cstdint>
#include <memory>

#include "transport/shm/peer_memory.h"

namespace hvd {
namespace {

// What moves between two barriers, at which waits are watched and can be interrupted. Shorter, and
// barriers add up; longer, and an abort waits for a write that is under way.
constexpr std::size_t kStride = std::size_t{32} << 20;

// Line j of rank i's slot tells j where to copy. Line i says whether i could.
class Noticeboard {
 public:
  struct Notice {
    PeerMemory data;
    bool sender_is_busy = false;  // with a copy of its own
  };
  static_assert(sizeof(Notice) <= kCacheLine);

  explicit Noticeboard(ShmBuffer& shm) : shm_(shm) { shm_.next_step(); }

  void post(int to, Notice notice) { std::construct_at(at<Notice>(shm_.rank(), to), notice); }
  const Notice& from(int rank) const { return *at<Notice>(rank, shm_.rank()); }

  void read(int rank, Range range, std::byte* to) {
    if (range.size() == 0 || refused_) return;
    refused_ = !from(rank).data.read(range.begin, {to + range.begin, range.size()});
    check(rank);  // or what was read may have been freed
  }

  void write(int rank, Range range, const std::byte* source) {
    if (range.size() == 0 || refused_) return;
    shm_.write_unless_aborted(rank, [&] {
      refused_ = !from(rank).data.write(range.begin, {source + range.begin, range.size()});
    });
    check(rank);
  }

  // Calls copy(range) for each stride of `bytes`. Returns whether all ranks' copies were allowed.
  template <class Copy>
  bool in_strides(std::size_t bytes, Copy copy) {
    for (std::size_t begin = 0; begin < bytes; begin += kStride) {
      copy(Range{begin, std::min(bytes, begin + kStride)});
      if (begin + kStride >= bytes) *at<bool>(shm_.rank(), shm_.rank()) = refused_;
      shm_.barrier();
    }
    for (int rank = 0; rank < shm_.size(); ++rank) {
      if (*at<bool>(rank, rank)) return false;
    }
    return true;
  }

 private:
  template <class T>
  T* at(int writer, int line) const {
    return reinterpret_cast<T*>(shm_.host_slots().at(writer, shm_.side()) + (line * kCacheLine));
  }

  // A rank that has given up arrives no more, so this wait ends in the failure that it has sent.
  void check(int rank) const {
    if (shm_.has_aborted(rank)) shm_.await(rank, UINT64_MAX);
  }

  ShmBuffer& shm_;
  bool refused_ = false;
};

}  // namespace

bool direct_alltoall(ShmBuffer& shm, Memory& memory, std::span<const Piece> outgoing,
                     std::span<const Piece> incoming, std::size_t longest) {
  const int me = shm.rank();
  Noticeboard board(shm);
  for (int rank = 0; rank < shm.size(); ++rank) {
    if (rank != me) board.post(rank, {PeerMemory(outgoing[rank].in)});
  }
  const auto posted = shm.arrive();
  Piece{outgoing[me].in, incoming[me].out, outgoing[me].bytes}.keep(memory, total_bytes(incoming));
  shm.await_all(posted);
  return board.in_strides(longest, [&](Range stride) {
    for (int distance = 1; distance < shm.size(); ++distance) {
      const int from = (me + distance) % shm.size();  // so that no sender is read by all at once
      board.read(from, stride.within(incoming[from].bytes), incoming[from].out);
    }
  });
}

bool direct_broadcast(ShmBuffer& shm, Memory& memory, Piece data, int root) {
  const int me = shm.rank();
  const bool root_copies = me == root && data.in != data.out;
  Noticeboard board(shm);
  for (int rank = 0; rank < shm.size(); ++rank) {
    if (rank != me) board.post(rank, {PeerMemory(me == root ? data.in : data.out), root_copies});
  }
  shm.barrier();
  const bool root_helps = me == root ? !root_copies : !board.from(root).sender_is_busy;
  return board.in_strides(data.bytes, [&](Range stride) {
    const std::size_t edge =
        stride.begin + (root_helps ? share_of(stride.size(), shm.size(), 0).size() : 0);
    if (me != root) return board.read(root, {edge, stride.end}, data.out);
    data.slice(stride).keep(memory);
    for (int rank = 0; rank < shm.size(); ++rank) {
      if (rank != root) board.write(rank, {stride.begin, edge}, data.in);
    }
  });
}

}  // namespace hvd
