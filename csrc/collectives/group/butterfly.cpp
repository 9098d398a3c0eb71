#include "collectives/group/butterfly.h"

#include <algorithm>
#include <bit>

namespace hvd {

std::size_t Butterfly::link_count(int size) { return std::bit_width(static_cast<unsigned>(size)); }

std::vector<int> Butterfly::partners(int rank, int size) {
  std::vector<int> peers;
  const Butterfly unconnected(rank, size, [&](int peer, std::size_t) {
    peers.push_back(peer);
    return nullptr;
  });
  return peers;
}

Butterfly::Butterfly(int rank, int size, const Connect& connect) {
  // The doubling runs among a power of two of *positions*. The first `pairs` positions hold two
  // ranks each, of which the second speaks for both.
  const int positions = static_cast<int>(std::bit_floor(static_cast<unsigned>(size)));
  const int pairs = size - positions;
  const auto first_rank = [&](int position) { return position + std::min(position, pairs); };
  const auto link_to = [&](int peer, std::size_t index) {
    return links_.emplace_back(connect(peer, index)).get();
  };

  const bool paired = rank < 2 * pairs;
  const int twin = rank ^ 1;
  if (paired) {
    steps_.push_back({Role::kSwap, twin, link_to(twin, 0), {rank, rank + 1}, {twin, twin + 1}});
    if (rank < twin) {
      steps_.push_back({Role::kTakeResult, twin, steps_[0].link});
      return;
    }
  }
  const int position = paired ? rank / 2 : rank - pairs;
  std::size_t index = 1;
  for (int width = 1; width < positions; width *= 2, ++index) {
    const auto block_around = [&](int member) {
      const int start = member / width * width;
      return Block{first_rank(start), first_rank(start + width)};
    };
    const int partner = position ^ width;
    const int peer = first_rank(partner + 1) - 1;
    steps_.push_back(
        {Role::kSwap, peer, link_to(peer, index), block_around(position), block_around(partner)});
  }
  if (paired) steps_.push_back({Role::kGiveResult, twin, steps_[0].link});
}

bool Butterfly::invited() {
  return std::ranges::any_of(links_, [](const auto& link) { return link->peek().has_value(); });
}

void Butterfly::close() {
  for (const auto& link : links_) link->close();
}

}  // namespace hvd
