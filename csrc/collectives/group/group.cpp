#include "collectives/group/group.h"

#include <algorithm>
#include <utility>

#include "transport/shm/link.h"

namespace hvd {

SharedLayout shared_layout(int size, std::size_t segment_bytes) {
  // Two ranks get a segment each; any number get at least a cache line.
  return {Pairing(size).link_count(), std::max(2 * segment_bytes, size * kCacheLine)};
}

Group::Group(const Membership& membership, const Tuning& tuning, Waiter& waiter, Warn warn)
    : topology_(membership.hosts, membership.rank),
      tuning_(tuning),
      waiter_(waiter),
      warn_(std::move(warn)),
      memory_(membership.memory),
      layout_(shared_layout(size(), tuning.segment_bytes)),
      data_(membership.transport, membership.first_channel, membership.members),
      links_(membership.transport, membership.first_channel + 1, membership.members),
      shm_(topology_.neighbours().size() > 1
               ? std::make_optional<ShmBuffer>(memory_, layout_, topology_.neighbours(),
                                               topology_.local_rank(), waiter)
               : std::nullopt),
      butterfly_(topology_, [this](int peer, std::size_t i) { return connect(peer, i); }),
      host_(tuning.segment_bytes, shm()) {}

int Group::position_of(int global_rank) const {
  return static_cast<int>(std::ranges::find(members(), global_rank) - members().begin());
}

std::size_t Group::small_bytes() const {
  // Each host adds two steps to a ring, worth about this much of a link's time. On a single host,
  // two barriers cost about as much as moving it once more.
  constexpr std::size_t kPerHost = std::size_t{8} << 10;
  constexpr std::size_t kAtMost = std::size_t{256} << 10;
  return std::min(kPerHost * topology_.hosts.size(), kAtMost);
}

Counters Group::counters() const {
  return {data_.bytes_sent(), butterfly_.traffic(), routes_.direct_transfers()};
}

std::unique_ptr<Link> Group::connect(int peer, std::size_t index) {
  if (topology_.host_of[peer] != topology_.host()) return channel_link(links_, peer);
  return shared_link(memory_->data() + layout_.inbox(topology_.local_rank(), index),
                     memory_->data() + layout_.inbox(topology_.local_rank_of[peer], index));
}

void Group::barrier() {
  Bytes state(1);
  merge(state, [](Bytes&, Block, ByteView, Block) {});
}

void Group::exchange(int to, ByteView outgoing, int from, ByteSpan incoming) {
  // Long enough to hide a handshake, and short enough that a slow link is not taken for a stall.
  const std::size_t stride = 64 * tuning_.segment_bytes;
  while (!outgoing.empty() || !incoming.empty()) {
    const ByteSpan into = incoming.first(std::min(stride, incoming.size()));
    const ByteView out_of = outgoing.first(std::min(stride, outgoing.size()));
    Transfer receiving = data_.receive(from, into);
    Transfer sending = data_.send(to, out_of);
    wait(receiving);
    wait(sending);
    incoming = incoming.subspan(into.size());
    outgoing = outgoing.subspan(out_of.size());
  }
}

ByteSpan Group::workspace(std::size_t bytes) {
  if (workspace_.size() < bytes) workspace_ = Bytes(bytes);
  return ByteSpan(workspace_).first(bytes);
}

bool Group::close() {
  butterfly_.close();
  const bool unwritten = !shm_ || shm_->abort();
  return unwritten && data_.quiet() && links_.quiet();
}

}  // namespace hvd
