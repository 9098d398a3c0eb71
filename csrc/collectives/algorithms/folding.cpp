#include "collectives/algorithms/folding.h"

#include <algorithm>
#include <array>
#include <vector>

#include "collectives/algorithms/ring.h"
#include "collectives/algorithms/shared.h"
#include "collectives/group/pairing.h"

namespace hvd {
namespace {

// No share of `share_of` is longer.
std::size_t longest_share(std::size_t bytes, std::size_t parts) {
  return round_up(ceil_div(bytes, parts), kCacheLine);
}

// What one of some members sends and receives to get every member's term of its own share.
struct Terms {
  std::vector<Piece> outgoing, incoming;

  // Only the first `owners` members have a share.
  Terms(Piece sums, std::size_t owners, std::size_t members, std::size_t self, std::byte* spare)
      : outgoing(members), incoming(members) {
    for (std::size_t i = 0; i < owners; ++i) {
      outgoing[i] = sums.slice(share_of(sums.bytes, owners, i));
    }
    const Piece& own = outgoing[self];
    for (std::size_t i = 0; i < members; ++i) {
      incoming[i] = i == self ? own : Piece{nullptr, spare + (i * own.bytes), own.bytes};
    }
  }

  // Once they have arrived: leaves their sum in the share.
  void fold(const Reduction& reduction, std::size_t self) const {
    const std::size_t count = incoming[self].bytes / size_of(wide(reduction.dtype));
    std::size_t left = incoming.size() - 1;
    Pairing(static_cast<int>(incoming.size())).fold([&](int lower, int upper) {
      const std::array sources{Source{incoming[lower].out, Form::kWide},
                               Source{incoming[upper].out, Form::kWide}};
      reduce(reduction, sources, {incoming[--left > 0 ? lower : self].out, Form::kWide}, count);
    });
  }
};

void fold_across_hosts(Group& group, const Reduction& reduction, Piece sums, std::byte* spare) {
  const RingOrder& rail = group.topology().rail;
  const Terms terms(sums, rail.size(), rail.size(), rail.position, spare);
  // A window as in the ring, but a single segment long in all. With less, each peer would begin
  // with a handshake on an idle link; with more, senders drift apart and meet at one receiver.
  const std::size_t segment_bytes = group.tuning().segment_bytes / Memory::kWindow;
  std::array<std::array<Transfer, 2>, Memory::kWindow> window;
  const auto drain = [&](std::array<Transfer, 2>& pair) {
    for (Transfer& transfer : pair) group.wait(transfer);
  };
  std::size_t started = 0;
  for (int distance = 1; distance < rail.size(); ++distance) {
    const int to = rail.around(distance);
    const int from = rail.around(-distance);
    for (std::size_t at = 0; at < longest_share(sums.bytes, rail.size()); at += segment_bytes) {
      const auto segment = [&](Piece piece) {
        return piece.slice(Range{at, at + segment_bytes}.within(piece.bytes));
      };
      const Piece sent = segment(terms.outgoing[to]);
      const Piece received = segment(terms.incoming[from]);
      auto& pair = window[started++ % window.size()];
      drain(pair);
      pair = {group.channel().receive(rail.ranks[from], {received.out, received.bytes}),
              group.channel().send(rail.ranks[to], {sent.in, sent.bytes})};
    }
  }
  std::ranges::for_each(window, drain);
  terms.fold(reduction, rail.position);
  ring_allgather(group, group.host(), rail, split_each({&sums, 1}, rail.size()));
}

}  // namespace

std::size_t folding_spare_bytes(const Group& group, std::size_t bytes) {
  const Topology& topology = group.topology();
  const std::size_t of_rail = longest_share(bytes, topology.rails);
  return std::max(topology.neighbours().size() * of_rail,
                  topology.hosts.size() * longest_share(of_rail, topology.hosts.size()));
}

void fold_sums(Group& group, const Reduction& reduction, ByteSpan sums, ByteSpan spare) {
  const Topology& topology = group.topology();
  const Piece whole{sums.data(), sums.data(), sums.size()};
  const int me = topology.local_rank();
  const Terms terms(whole, topology.rails, topology.neighbours().size(), me, spare.data());
  ShmBuffer* shm = group.shm();
  if (shm != nullptr) {
    shared_alltoall(*shm, group.host(), terms.outgoing, terms.incoming,
                    longest_share(whole.bytes, topology.rails));
    terms.fold(reduction, me);
  }
  if (!topology.one_host() && topology.rail.position >= 0) {
    fold_across_hosts(group, reduction, terms.outgoing[me], spare.data());
  }
  if (shm != nullptr) shared_allgather(*shm, group.host(), split_each({&whole, 1}, topology.rails));
}

}  // namespace hvd
