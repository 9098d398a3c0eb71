#include "collectives/group/butterfly.h"

#include <algorithm>
#include <numeric>
#include <span>

namespace hvd {

Butterfly::Butterfly(const Topology& topology, const Connect& connect) {
  // `ranks` are the pairing's members, and member i speaks for the places from edges[i] on.
  const auto add = [&](const std::vector<Pairing::Step>& steps, std::span<const int> ranks,
                       std::span<const int> edges) {
    const auto places = [&](Block members) {
      return Block{edges[members.first], edges[members.end]};
    };
    for (const Pairing::Step& step : steps) {
      const int peer = ranks[step.peer];
      const auto known = std::ranges::find(steps_, peer, &Step::peer);
      Link* link =
          known != steps_.end() ? known->link : links_.emplace_back(connect(peer, step.link)).get();
      steps_.push_back({step.role, peer, link, places(step.own), places(step.other)});
    }
  };

  const std::vector<int>& neighbours = topology.neighbours();
  const Pairing within_host(static_cast<int>(neighbours.size()));
  std::vector<int> own_edges(neighbours.size() + 1);
  std::iota(own_edges.begin(), own_edges.end(), topology.place_of[neighbours[0]]);
  add(within_host.steps(topology.local_rank()), neighbours, own_edges);
  if (topology.one_host()) return;

  if (topology.local_rank() == 0) {
    std::vector<int> host_edges{0};
    for (const std::vector<int>& host : topology.hosts) {
      host_edges.push_back(host_edges.back() + static_cast<int>(host.size()));
    }
    add(Pairing(topology.rail.size()).steps(topology.host()), topology.rail.ranks, host_edges);
  }
  add(within_host.steps_from_first(topology.local_rank()), neighbours, own_edges);
}

std::vector<int> Butterfly::partners() const {
  std::vector<int> peers;
  for (const Step& step : steps_) {
    if (step.role == Role::kSwap) peers.push_back(step.peer);
  }
  return peers;
}

bool Butterfly::invited() {
  return std::ranges::any_of(links_, [](const auto& link) { return link->peek().has_value(); });
}

void Butterfly::close() {
  for (const auto& link : links_) link->close();
}

}  // namespace hvd
