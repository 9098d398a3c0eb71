#include "transport/shm/peer_memory.h"

#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <random>
#include <utility>

namespace hvd {
namespace {

struct Identity {
  pid_t process = getpid();
  std::uint64_t proof = [] {
    std::random_device source;
    return std::uniform_int_distribution<std::uint64_t>()(source);
  }();
};

const Identity& own_identity() {
  static const Identity identity;
  return identity;
}

}  // namespace

PeerMemory::PeerMemory(const std::byte* own)
    : data_(own),
      process_(own_identity().process),
      proof_(own_identity().proof),
      proof_at_(&own_identity().proof) {}

bool PeerMemory::read(ByteSpan into) const {
  std::uint64_t proof = 0;
  const std::array<iovec, 2> local{{{&proof, sizeof(proof)}, {into.data(), into.size()}}};
  const std::array<iovec, 2> remote{{{const_cast<std::uint64_t*>(proof_at_), sizeof(proof)},
                                     {const_cast<std::byte*>(data_), into.size()}}};
  const ssize_t got = process_vm_readv(process_, local.data(), 2, remote.data(), 2, 0);
  return std::cmp_equal(got, sizeof(proof) + into.size()) && proof == proof_;
}

}  // namespace hvd
