#include "backends/nccl/fallback.h"

#include <vector>

namespace hvd::nccl {

void Fallback::allreduce(Piece data, const Reduction& reduction) {
  const Team neighbours = host(topology_.rails);
  scatter(neighbours, data, reduction);
  if (const RingOrder& order = topology_.rail; order.position >= 0) {
    const Team rail{order.ranks, static_cast<std::size_t>(order.position), order.ranks.size()};
    const Piece own = neighbours.share(data, neighbours.position);
    scatter(rail, own, reduction);
    gather(rail, own);
  }
  gather(neighbours, data);
}

void Fallback::allreduce_within_host(Piece data, const Reduction& reduction) {
  const Team neighbours = host(topology_.neighbours().size());
  scatter(neighbours, data, reduction);
  gather(neighbours, data);
}

void Fallback::broadcast_within_host(Piece data) { gather(host(1), data); }

Piece Fallback::Team::share(Piece data, std::size_t member) const {
  return data.slice(member < owners ? share_of(data.bytes, owners, member) : Range{});
}

Fallback::Team Fallback::host(std::size_t owners) const {
  return {topology_.neighbours(), static_cast<std::size_t>(topology_.local_rank()), owners};
}

void Fallback::scatter(const Team& team, Piece data, const Reduction& reduction) {
  if (team.ranks.size() == 1) return;
  const Piece own = team.share(data, team.position);
  const std::size_t stride = round_up(own.bytes, kCacheLine);
  const Piece inbox = inbox_.get(team.ranks.size() * stride);
  const auto term = [&](std::size_t i) {
    return inbox.slice({i * stride, (i * stride) + own.bytes});
  };
  for (std::size_t i = 0; i < team.ranks.size(); ++i) {
    if (i == team.position) {
      memory_.copy(own.in, own.bytes, term(i).out);
    } else {
      connection_.send(team.share(data, i), team.ranks[i]);
      connection_.receive(term(i), team.ranks[i]);
    }
  }
  connection_.launch();

  // A kernel takes only so many terms, so what it has combined is the first of the next.
  std::vector<Source> sources;
  for (std::size_t i = 0; i < team.ranks.size(); ++i) {
    sources.push_back({term(i).in, Form::kPartial});
    if (sources.size() < Batch::kMostSources && i + 1 < team.ranks.size()) continue;
    memory_.reduce(reduction, sources, {own.out, Form::kPartial},
                   own.bytes / size_of(reduction.dtype));
    memory_.start();
    sources = {{own.in, Form::kPartial}};
  }
}

void Fallback::gather(const Team& team, Piece data) {
  for (std::size_t i = 0; i < team.ranks.size(); ++i) {
    if (i == team.position) continue;
    connection_.send(team.share(data, team.position), team.ranks[i]);
    connection_.receive(team.share(data, i), team.ranks[i]);
  }
  connection_.launch();
}

}  // namespace hvd::nccl
