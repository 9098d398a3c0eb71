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
    : data_(const_cast<std::byte*>(own)),
      process_(own_identity().process),
      proof_(own_identity().proof),
      proof_at_(&own_identity().proof) {}

bool PeerMemory::read(std::size_t offset, ByteSpan into) const {
  std::uint64_t proof = 0;
  const std::array<iovec, 2> local{{{&proof, sizeof(proof)}, {into.data(), into.size()}}};
  const std::array<iovec, 2> remote{
      {{const_cast<std::uint64_t*>(proof_at_), sizeof(proof)}, {data_ + offset, into.size()}}};
  const ssize_t got = process_vm_readv(process_, local.data(), 2, remote.data(), 2, 0);
  return std::cmp_equal(got, sizeof(proof) + into.size()) && proof == proof_;
}

bool PeerMemory::write(std::size_t offset, ByteView from) const {
  const iovec local{const_cast<std::byte*>(from.data()), from.size()};
  const iovec remote{data_ + offset, from.size()};
  return read(0, {}) &&
         std::cmp_equal(process_vm_writev(process_, &local, 1, &remote, 1, 0), from.size());
}

}  // namespace hvd
