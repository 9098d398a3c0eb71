#include "collectives/group/topology.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

namespace hvd {

Topology::Topology(std::span<const int> labels, int own_rank)
    : rank(own_rank), rails(labels.size()) {
  std::unordered_map<int, int> numbers;
  for (const int label : labels) {
    const auto [entry, is_new] = numbers.try_emplace(label, hosts.size());
    if (is_new) hosts.emplace_back();
    std::vector<int>& members = hosts[entry->second];
    local_rank_of.push_back(static_cast<int>(members.size()));
    members.push_back(size());
    host_of.push_back(entry->second);
  }
  for (const std::vector<int>& members : hosts) {
    rails = std::min(rails, members.size());
    by_host.ranks.insert(by_host.ranks.end(), members.begin(), members.end());
  }
  place_of.resize(size());
  for (int place = 0; place < size(); ++place) place_of[by_host.ranks[place]] = place;
  by_host.position = place_of[rank];
  if (std::cmp_less(local_rank(), rails)) {
    for (const std::vector<int>& members : hosts) rail.ranks.push_back(members[local_rank()]);
    rail.position = host();
  }
}

}  // namespace hvd
