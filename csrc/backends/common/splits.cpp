#include "backends/common/splits.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "collectives/collectives.h"
#include "request/arguments.h"

namespace hvd {
namespace {

// Explicit splits go only to their receivers: in the round they would be n^2 numbers on every rank.
// Each comes with its sender's longest, and the longest of all is returned.
std::size_t exchange_splits(Group& group, Request& request) {
  using Entry = std::array<std::int64_t, 2>;
  const auto size = static_cast<std::size_t>(group.size());
  auto* entries = reinterpret_cast<Entry*>(group.workspace(2 * size * sizeof(Entry)).data());
  const auto piece = [&](std::size_t i) {
    auto* bytes = reinterpret_cast<std::byte*>(entries + i);
    return Piece{bytes, bytes, sizeof(Entry)};
  };
  std::int64_t longest = std::ranges::max(request.splits);
  std::vector<Piece> outgoing, incoming;
  for (std::size_t rank = 0; rank < size; ++rank) {
    entries[rank] = {request.splits[rank], longest};
    outgoing.push_back(piece(rank));
    incoming.push_back(piece(size + rank));
  }
  alltoall(group, group.host(), outgoing, incoming, sizeof(Entry));
  for (const auto& [split, senders_longest] : std::span(entries + size, size)) {
    Reader::expect(0 <= split && split <= senders_longest);
    request.received_splits.push_back(split);
    longest = std::max(longest, senders_longest);
  }
  return longest;
}

// A gather or a scatter is an alltoall in which only the root receives, or sends. The round has
// told every rank all the rows.
std::size_t derive_splits(const Group& group, const Task& task) {
  Request& request = *task.request;
  const PerRank<std::size_t> rows = task.rows_by_rank(0, group.size());
  const int root = group.position_of(request.signature.root);
  const bool scatters = request.signature.kind == Kind::kScatter;
  PerRank<std::int64_t> shares, with_root(group.size(), 0);
  for (int rank = 0; rank < group.size(); ++rank) {
    shares.push_back(static_cast<std::int64_t>(
        scatters ? scattered_rows(rows[root], group.size(), rank).size() : rows[rank]));
  }
  const PerRank<std::int64_t> with_all = group.rank() == root ? shares : with_root;
  with_root[root] = shares[group.rank()];
  request.splits = scatters ? with_all : with_root;
  request.received_splits = scatters ? with_root : with_all;
  return std::ranges::max(shares);
}

}  // namespace

std::size_t settle_splits(Group& group, const Task& task) {
  Request& request = *task.request;
  if (request.signature.kind != Kind::kAlltoall) return derive_splits(group, task);
  const std::int64_t size = group.size();
  if (!request.signature.uneven) {
    request.splits = PerRank<std::int64_t>(size, request.signature.tensors[0].shape[0] / size);
  }
  if (task.on_any_rank(&Signature::uneven)) {
    return exchange_splits(group, request);
  }
  for (const std::size_t rows : task.rows_by_rank(0, group.size())) {
    request.received_splits.push_back(static_cast<std::int64_t>(rows) / size);
  }
  return std::ranges::max(request.received_splits);
}

}  // namespace hvd
