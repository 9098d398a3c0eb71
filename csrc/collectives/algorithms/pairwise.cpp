#include "collectives/algorithms/pairwise.h"

#include <algorithm>
#include <array>

namespace hvd {

void pairwise_exchange(Group& group, Memory& memory, int to, ByteView outgoing, int from,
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

}  // namespace hvd
