#include "collectives/algorithms/direct.h"

#include <memory>

#include "common/errors.h"
#include "transport/shm/peer_memory.h"

namespace hvd {
namespace {

// Below, the system call costs more than the second copy. Above, the pieces come from main memory
// either way, and the shared-memory buffer's copies stay in cache.
constexpr std::size_t kShortest = std::size_t{64} << 10;
constexpr std::size_t kLongest = std::size_t{2} << 20;

static_assert(sizeof(PeerMemory) <= kCacheLine);

}  // namespace

bool direct_alltoall(ShmBuffer& shm, Memory& memory, std::span<const Piece> outgoing,
                     std::span<const Piece> incoming, std::size_t longest) {
  if (!memory.is_host() || !shm.may_read_peers() || longest < kShortest || longest > kLongest) {
    return false;
  }
  const int me = shm.rank();
  // Line j of rank i's slot says where its piece for j lies. Line i says whether i could read.
  const auto line = [&](int from, int to) {
    return shm.host_slots().at(from, shm.side()) + (to * kCacheLine);
  };
  const auto source = [&](int from, int to) {
    return reinterpret_cast<PeerMemory*>(line(from, to));
  };

  shm.next_step();
  for (int rank = 0; rank < shm.size(); ++rank) {
    if (rank != me) std::construct_at(source(me, rank), outgoing[rank].in);
  }
  Piece{outgoing[me].in, incoming[me].out, outgoing[me].bytes}.keep(memory);
  shm.barrier();
  bool all_read = true;
  for (int distance = 1; distance < shm.size() && all_read; ++distance) {
    const int from = (me + distance) % shm.size();  // so that no sender is read by all at once
    all_read = source(from, me)->read({incoming[from].out, incoming[from].bytes});
    if (shm.has_aborted(from))
      throw Failure(ErrorKind::kPeerLost, "another rank gave up in mid-transfer.");
  }
  *line(me, me) = static_cast<std::byte>(all_read);
  shm.barrier();
  for (int rank = 0; rank < shm.size(); ++rank) {
    if (*line(rank, rank) == std::byte{0}) shm.stop_reading_peers();
  }
  if (shm.may_read_peers()) shm.count_direct_read();
  return shm.may_read_peers();
}

}  // namespace hvd
