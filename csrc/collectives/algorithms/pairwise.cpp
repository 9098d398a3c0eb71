#include "collectives/algorithms/pairwise.h"

#include <algorithm>
#include <array>

namespace hvd {
namespace {

void exchange(Group& group, Memory& memory, int to, ByteView outgoing, int from,
              ByteSpan incoming) {
  if (memory.is_host()) return group.exchange(to, outgoing, from, incoming);
  struct Track {
    ByteSpan destination;
    Transfer sending, receiving;
  };
  std::array<Track, Memory::kWindow> tracks;
  const auto take_segment = [&](auto& rest) {
    const auto segment = rest.first(std::min(rest.size(), memory.segment_bytes()));
    rest = rest.subspan(segment.size());
    return segment;
  };
  const std::size_t segments =
      ceil_div(std::max(outgoing.size(), incoming.size()), memory.segment_bytes());
  for (std::size_t i = 0; i < segments + tracks.size(); ++i) {
    Track& track = tracks[i % tracks.size()];
    std::byte* inbox = memory.scratch(2 * (i % tracks.size()));
    std::byte* outbox = memory.scratch((2 * (i % tracks.size())) + 1);
    group.wait(track.receiving);
    memory.copy(inbox, track.destination.size(), track.destination.data());
    group.wait(track.sending);
    const ByteView source = take_segment(outgoing);
    memory.copy(source.data(), source.size(), outbox);
    memory.finish();
    track.destination = take_segment(incoming);
    track.receiving = group.channel().receive(from, {inbox, track.destination.size()});
    track.sending = group.channel().send(to, {outbox, source.size()});
  }
}

}  // namespace

void pairwise_alltoall(Group& group, Memory& memory, std::span<const Piece> outgoing,
                       std::span<const Piece> incoming) {
  const int me = group.rank();
  Piece{outgoing[me].in, incoming[me].out, outgoing[me].bytes}.keep(memory);
  for (int distance = 1; distance < group.size(); ++distance) {
    const int to = (me + distance) % group.size();
    const int from = (me + group.size() - distance) % group.size();
    exchange(group, memory, to, {outgoing[to].in, outgoing[to].bytes}, from,
             {incoming[from].out, incoming[from].bytes});
  }
  memory.finish();
}

void pairwise_alltoall_on_rail(Group& group, std::span<const Piece> outgoing,
                               std::span<const Piece> incoming, std::size_t longest) {
  const RingOrder& rail = group.topology().rail;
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
    for (std::size_t at = 0; at < longest; at += segment_bytes) {
      const Range segment{at, at + segment_bytes};
      const Piece sent = outgoing[to].slice(segment.within(outgoing[to].bytes));
      const Piece received = incoming[from].slice(segment.within(incoming[from].bytes));
      auto& pair = window[started++ % window.size()];
      drain(pair);
      pair = {group.channel().receive(rail.ranks[from], {received.out, received.bytes}),
              group.channel().send(rail.ranks[to], {sent.in, sent.bytes})};
    }
  }
  std::ranges::for_each(window, drain);
}

}  // namespace hvd
