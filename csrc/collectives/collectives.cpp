#include "collectives/collectives.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "collectives/algorithms/adasum.h"
#include "collectives/algorithms/direct.h"
#include "collectives/algorithms/doubling.h"
#include "collectives/algorithms/pairwise.h"
#include "collectives/algorithms/ring.h"
#include "collectives/algorithms/shared.h"
#include "collectives/algorithms/tree.h"

namespace hvd {
namespace {

void reduce_alone(Memory& memory, const Pieces& data, const Reduction& reduction) {
  data.for_each(data.all(), [&](Piece piece, std::size_t) {
    if (reduction.prescale == 1 && reduction.postscale == 1) return piece.keep(memory);
    memory.convert(reduction, {piece.in, Form::kTensor}, {piece.out, Form::kTensor},
                   piece.bytes / size_of(reduction.dtype));
  });
  memory.finish();
}

Chunks select(const Chunks& chunks, std::span<const int> ranks) {
  Chunks selected;
  for (const int rank : ranks) selected.push_back(chunks[rank]);
  return selected;
}

// Each host sums its ranks' inputs onto its lanes, each lane rings its share round the hosts, and
// each host shares out the results. A host's link carries what it would for one rank.
// Cost, for h hosts: 2 (h - 1) steps of a ring, between two passes over the board.
void allreduce_across_hosts(Group& group, Memory& memory, std::span<const Piece> tensors,
                            const Reduction& reduction) {
  const Placement& placement = group.placement();
  Board* board = group.board();
  Chunks lanes = split_each(tensors, placement.lanes);
  if (board != nullptr) {
    shared_reducescatter(*board, memory, lanes, reduction, Form::kPartial);
    for (Pieces& lane : lanes) lane = lane.results();
  }
  if (placement.lane.position >= 0) {
    const Pieces& own = lanes[placement.local_rank()];
    std::vector<Piece> shares;
    own.for_each(own.all(), [&](Piece piece, std::size_t) { shares.push_back(piece); });
    ring_allreduce(group, memory, placement.lane, split_each(shares, placement.hosts.size()),
                   reduction, board != nullptr ? Form::kPartial : Form::kTensor);
  }
  if (board != nullptr) shared_allgather(*board, memory, lanes);
}

void allreduce_large(Group& group, Memory& memory, std::span<const Piece> tensors,
                     const Reduction& reduction) {
  if (group.size() == 1) return reduce_alone(memory, split_each(tensors, 1)[0], reduction);
  if (!group.placement().one_host())
    return allreduce_across_hosts(group, memory, tensors, reduction);
  shared_allreduce(*group.board(), memory, split_each(tensors, group.size()), reduction);
}

// With each host's own chunks gathered there, the lanes ring a share of each round the hosts.
// Cost, for h equal hosts: h - 1 steps, and S (h - 1) / h bytes from each host.
void allgather_across_hosts(Group& group, Memory& memory, const Chunks& chunks) {
  const Placement& placement = group.placement();
  Chunks of_own_lane(placement.hosts.size());
  Chunks from_afar(placement.lanes);
  for (int rank = 0; rank < group.size(); ++rank) {
    const Pieces chunk = chunks[rank].results();
    for (int lane = 0; std::cmp_less(lane, placement.lanes); ++lane) {
      const Range share = share_of(chunk.size(), placement.lanes, lane);
      const int host = placement.host_of[rank];
      if (lane == placement.local_rank()) of_own_lane[host].append(chunk, share);
      if (host != placement.host()) from_afar[lane].append(chunk, share);
    }
  }
  if (placement.lane.position >= 0) ring_allgather(group, memory, placement.lane, of_own_lane);
  if (group.board() != nullptr) shared_allgather(*group.board(), memory, from_afar);
}

// Between two ranks, an allgather of one tensor is an alltoall. Among more, the board's second copy
// is shared by several readers, and reading directly saves little.
bool swap_directly(Group& group, Memory& memory, const Chunks& chunks) {
  if (group.size() != 2 || !group.placement().one_host()) return false;
  const std::array blocks{chunks[0].direct(memory, chunks[0].all()),
                          chunks[1].direct(memory, chunks[1].all())};
  if (blocks[0].out == nullptr || blocks[1].out == nullptr) return false;
  const Piece own = blocks[group.rank()];
  return direct_alltoall(*group.board(), memory, std::array{own, own}, blocks,
                         std::max(blocks[0].bytes, blocks[1].bytes));
}

}  // namespace

bool is_small(const Group& group, const Reduction& reduction, std::size_t bytes) {
  if (reduction.op == Op::kAdasum || group.tuning().algorithm == Algorithm::kRing) return false;
  if (group.tuning().algorithm == Algorithm::kDoubling) return true;
  // Within a host, two barriers cost about as much as moving this once more.
  constexpr std::size_t kWithinHost = std::size_t{4} << 10;
  // Each host adds two steps to a ring, worth about this much of a link's time. But in doubling
  // every rank of a host uses that link.
  constexpr std::size_t kPerHost = std::size_t{8} << 10;
  constexpr std::size_t kAtMost = std::size_t{256} << 10;
  const std::size_t hosts = group.placement().hosts.size();
  const std::size_t limit =
      std::clamp(kPerHost * hosts * hosts / group.size(), kWithinHost, kAtMost);
  return RunningSum{reduction, {nullptr, nullptr, bytes}}.bytes() <= limit;
}

void allreduce(Group& group, Memory& memory, std::span<const Piece> tensors,
               const Reduction& reduction) {
  if (reduction.op == Op::kAdasum) {
    for (const Piece& tensor : tensors) adasum_allreduce(group, memory, tensor, reduction);
    return;
  }
  std::vector<Piece> small, large;
  for (const Piece& tensor : tensors) {
    (is_small(group, reduction, tensor.bytes) ? small : large).push_back(tensor);
  }
  // Fused, small tensors are as good as a large one, provided that their bits stay the same. Up to
  // three ranks they do: the butterfly then adds in rank order, as the board does.
  if (small.size() > 1 && group.size() <= 3 && group.placement().one_host() &&
      group.tuning().algorithm == Algorithm::kAuto) {
    return allreduce_large(group, memory, tensors, reduction);
  }
  if (!small.empty()) doubling_allreduce(group, memory, small, reduction);
  if (!large.empty()) allreduce_large(group, memory, large, reduction);
}

void reducescatter(Group& group, Memory& memory, const Chunks& chunks, const Reduction& reduction) {
  if (group.size() == 1) return reduce_alone(memory, chunks[0], reduction);
  const Placement& placement = group.placement();
  if (placement.one_host()) {
    return shared_reducescatter(*group.board(), memory, chunks, reduction, Form::kTensor);
  }
  // Two levels would need room for partial sums of other ranks' chunks.
  ring_reducescatter(group, memory, placement.by_host, select(chunks, placement.by_host.ranks),
                     reduction);
}

void allgather(Group& group, Memory& memory, const Chunks& chunks) {
  if (swap_directly(group, memory, chunks)) return;
  const Placement& placement = group.placement();
  if (Board* board = group.board()) {
    shared_allgather(*board, memory, select(chunks, placement.neighbours()));
  } else {
    chunks[group.rank()].keep(memory, chunks[group.rank()].all());
    memory.finish();
  }
  if (!placement.one_host()) allgather_across_hosts(group, memory, chunks);
}

void broadcast(Group& group, Memory& memory, const Pieces& data, int root) {
  const Placement& placement = group.placement();
  // One rank of each host receives for it: the first, or the root itself.
  Team receivers{{}, placement.host()};
  for (const std::vector<int>& host : placement.hosts) receivers.ranks.push_back(host[0]);
  receivers.ranks[placement.host_of[root]] = root;
  const int receiver = receivers.ranks[placement.host()];

  if (!placement.one_host() && group.rank() == receiver) {
    tree_broadcast(group, memory, receivers, data, placement.host_of[root]);
  }
  if (Board* board = group.board()) {
    shared_broadcast(*board, memory, receiver == root ? data : data.results(),
                     placement.local_rank_of[receiver]);
  } else if (group.rank() == root) {
    data.keep(memory, data.all());
    memory.finish();
  }
}

// Across hosts: n - 1 steps, in each of which a rank sends to one peer and receives from another.
void alltoall(Group& group, Memory& memory, std::span<const Piece> outgoing,
              std::span<const Piece> incoming, std::size_t longest) {
  const int me = group.rank();
  Board* board = group.placement().one_host() ? group.board() : nullptr;
  if (board != nullptr && direct_alltoall(*board, memory, outgoing, incoming, longest)) return;
  Piece{outgoing[me].in, incoming[me].out, outgoing[me].bytes}.keep(memory);
  if (board != nullptr) return shared_alltoall(*board, memory, outgoing, incoming, longest);
  for (int distance = 1; distance < group.size(); ++distance) {
    const int to = (me + distance) % group.size();
    const int from = (me + group.size() - distance) % group.size();
    pairwise_exchange(group, memory, to, {outgoing[to].in, outgoing[to].bytes}, from,
                      {incoming[from].out, incoming[from].bytes});
  }
  memory.finish();
}

std::string first_complaint(Group& group, const std::string& own) {
  const ByteView text = std::as_bytes(std::span(own.c_str(), own.size() + 1));
  Bytes state(text.begin(), text.end());
  const auto merge = [](Bytes& ours, Block our_block, ByteView theirs, Block their_block) {
    if (theirs.size() > 1 && (ours.size() == 1 || their_block.first < our_block.first)) {
      ours.assign(theirs.begin(), theirs.end());
    }
  };
  Butterfly& butterfly = group.butterfly();
  group.waiter().until([&] { return butterfly.advance(state, merge); }, butterfly.awaited());
  return {reinterpret_cast<const char*>(state.data()), state.size() - 1};
}

}  // namespace hvd
