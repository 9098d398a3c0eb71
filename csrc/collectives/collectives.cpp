#include "collectives/collectives.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>
#include <vector>

#include "collectives/algorithms/adasum.h"
#include "collectives/algorithms/direct.h"
#include "collectives/algorithms/doubling.h"
#include "collectives/algorithms/folding.h"
#include "collectives/algorithms/pairwise.h"
#include "collectives/algorithms/ring.h"
#include "collectives/algorithms/shared.h"
#include "collectives/algorithms/sums.h"
#include "collectives/algorithms/tree.h"
#include "reduce/integer_sums.h"

namespace hvd {
namespace {

void reduce_alone(Memory& memory, const Pieces& data, const Reduction& reduction) {
  data.for_each(data.all(), [&](Piece piece, std::size_t) {
    if (reduction.prescale == 1 && !reduction.scales_result()) return piece.keep(memory);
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

// Each host sums its ranks' inputs onto its rails, each rail rings its share round the hosts, and
// each host shares out the results. A host's link carries what it would for one rank.
// Cost, for h hosts: 2 (h - 1) steps of a ring, between two passes over the shared-memory buffer.
void allreduce_across_hosts(Group& group, Memory& memory, std::span<const Piece> tensors,
                            const Reduction& reduction) {
  const Topology& topology = group.topology();
  ShmBuffer* shm = group.shm();
  Chunks rails = split_each(tensors, topology.rails);
  if (shm != nullptr) {
    shared_reducescatter(*shm, memory, rails, reduction, Form::kPartial);
    for (Pieces& rail : rails) rail = rail.results();
  }
  if (topology.rail.position >= 0) {
    const Pieces& own = rails[topology.local_rank()];
    std::vector<Piece> shares;
    own.for_each(own.all(), [&](Piece piece, std::size_t) { shares.push_back(piece); });
    ring_allreduce(group, memory, topology.rail, split_each(shares, topology.hosts.size()),
                   reduction, shm != nullptr ? Form::kPartial : Form::kTensor);
  }
  if (shm != nullptr) shared_allgather(*shm, memory, rails);
}

void allreduce_large(Group& group, Memory& memory, std::span<const Piece> tensors,
                     const Reduction& reduction) {
  if (group.size() == 1) return reduce_alone(memory, split_each(tensors, 1)[0], reduction);
  if (!group.topology().one_host())
    return allreduce_across_hosts(group, memory, tensors, reduction);
  shared_allreduce(*group.shm(), memory, split_each(tensors, group.size()), reduction);
}

// With each host's own chunks gathered there, the rails ring a share of each round the hosts.
// Cost, for h equal hosts: h - 1 steps, and S (h - 1) / h bytes from each host.
void allgather_across_hosts(Group& group, Memory& memory, const Chunks& chunks) {
  const Topology& topology = group.topology();
  Chunks of_own_rail(topology.hosts.size());
  Chunks from_afar(topology.rails);
  for (int rank = 0; rank < group.size(); ++rank) {
    const Pieces chunk = chunks[rank].results();
    for (int rail = 0; std::cmp_less(rail, topology.rails); ++rail) {
      const Range share = share_of(chunk.size(), topology.rails, rail);
      const int host = topology.host_of[rank];
      if (rail == topology.local_rank()) of_own_rail[host].append(chunk, share);
      if (host != topology.host()) from_afar[rail].append(chunk, share);
    }
  }
  if (topology.rail.position >= 0) ring_allgather(group, memory, topology.rail, of_own_rail);
  if (group.shm() != nullptr) shared_allgather(*group.shm(), memory, from_afar);
}

// The three collectives below may copy directly, if each rank's part is one piece of host memory.
using enum Routes::Collective;

void alltoall_within_host(Group& group, Memory& memory, std::span<const Piece> outgoing,
                          std::span<const Piece> incoming, std::size_t longest) {
  ShmBuffer& shm = *group.shm();
  const auto buffered = [&] { shared_alltoall(shm, memory, outgoing, incoming, longest); };
  if (!memory.is_host() || !group.routes().has_choice(longest)) return buffered();
  const auto direct = [&] { return direct_alltoall(shm, memory, outgoing, incoming, longest); };
  group.routes().take_quicker(shm, kAlltoall, longest, std::cref(direct), std::cref(buffered));
}

void allgather_within_host(Group& group, Memory& memory, const Chunks& chunks) {
  ShmBuffer& shm = *group.shm();
  const auto buffered = [&] { shared_allgather(shm, memory, chunks); };
  const std::size_t longest = std::ranges::max_element(chunks, {}, &Pieces::size)->size();
  if (!memory.is_host() || !group.routes().has_choice(longest) ||
      std::ranges::any_of(chunks, &Pieces::is_fused)) {
    return buffered();
  }
  const auto direct = [&] {
    PerRank<Piece> blocks;
    for (const Pieces& chunk : chunks) blocks.push_back(chunk.direct(memory, chunk.all()));
    const PerRank<Piece> own(blocks.size(), blocks[shm.rank()]);
    return direct_alltoall(shm, memory, own, blocks, longest);
  };
  group.routes().take_quicker(shm, kAllgather, longest, std::cref(direct), std::cref(buffered));
}

void broadcast_within_host(Group& group, Memory& memory, const Pieces& data, int root) {
  ShmBuffer& shm = *group.shm();
  const auto buffered = [&] { shared_broadcast(shm, memory, data, root); };
  if (!memory.is_host() || !group.routes().has_choice(data.size()) || data.is_fused()) {
    return buffered();
  }
  const auto direct = [&] {
    return direct_broadcast(shm, memory, data.direct(memory, data.all()), root);
  };
  group.routes().take_quicker(shm, kBroadcast, data.size(), std::cref(direct), std::cref(buffered));
}

// An integer Average whose sum may not fit its dtype. The host sums it as int64, a segment at a
// time, in the workspace: an allreduce of a single tensor makes no use of that.
// Cost: an allreduce of 8 bytes an element, or of 16 for 64-bit integers.
void average_as_int64(Group& group, Memory& memory, const Pieces& data, const Reduction& reduction,
                      bool writes) {
  const IntegerSums sums{reduction};
  const std::size_t segment_bytes = memory.segment_bytes();
  for (std::size_t index = 0; index < ceil_div(data.size(), segment_bytes); ++index) {
    const Range range = data.segment(index, segment_bytes);
    const ByteSpan totals = group.workspace(sums.length(range.size()));
    for_each_on_host<Access::kRead>(memory, data, range, [&](Piece piece, std::size_t at) {
      sums.begin(piece.in, piece.bytes, totals.data() + sums.length(at));
    });
    const Piece all{totals.data(), totals.data(), totals.size()};
    allreduce(group, group.host(), {&all, 1}, {DType::kInt64, Op::kSum, group.size()});
    if (!writes) continue;
    for_each_on_host<Access::kWrite>(memory, data, range, [&](Piece piece, std::size_t at) {
      sums.end(totals.data() + sums.length(at), piece.bytes, piece.out);
    });
  }
}

// Whether this many bytes are summed in the order of recursive doubling. Like all else that decides
// a tensor's bits, this depends on the tensor and the topology alone.
bool is_small(const Group& group, const Reduction& reduction, std::size_t bytes) {
  if (group.tuning().algorithm != Algorithm::kAuto) {
    return group.tuning().algorithm == Algorithm::kDoubling;
  }
  return Sums{reduction}.length(bytes) <= group.small_bytes();
}

}  // namespace

bool doubles_in_rank_order(const Group& group) {
  return group.topology().one_host() && group.size() <= 3;
}

void allreduce(Group& group, Memory& memory, std::span<const Piece> tensors,
               const Reduction& reduction) {
  if (reduction.op == Op::kAdasum) {
    RingOrder all{std::vector<int>(group.size()), group.rank()};
    std::iota(all.ranks.begin(), all.ranks.end(), 0);
    for (const Piece& tensor : tensors) adasum_allreduce(group, memory, all, tensor, reduction);
    return;
  }
  if (IntegerSums::are_needed(reduction)) {
    return average_as_int64(group, memory, split_each(tensors, 1)[0], reduction, true);
  }
  // Where the bits are the same either way, only a device's lone small tensor gains by doubling.
  if (doubles_in_rank_order(group) && group.tuning().algorithm == Algorithm::kAuto &&
      (memory.is_host() || tensors.size() > 1)) {
    return allreduce_large(group, memory, tensors, reduction);
  }
  Pieces small;
  std::vector<Piece> large;
  for (const Piece& tensor : tensors) {
    if (is_small(group, reduction, tensor.bytes)) {
      small.append(tensor);
    } else {
      large.push_back(tensor);
    }
  }
  if (small.size() > 0) {
    const bool small_together = is_small(group, reduction, small.size());
    (small_together ? doubling_allreduce : folding_allreduce)(group, memory, small, reduction);
  }
  if (!large.empty()) allreduce_large(group, memory, large, reduction);
}

void reducescatter(Group& group, Memory& memory, const Chunks& chunks, const Reduction& reduction) {
  if (group.size() == 1) return reduce_alone(memory, chunks[0], reduction);
  if (IntegerSums::are_needed(reduction)) {
    for (int rank = 0; rank < group.size(); ++rank) {
      average_as_int64(group, memory, chunks[rank], reduction, rank == group.rank());
    }
    return;
  }
  const Topology& topology = group.topology();
  if (topology.one_host()) {
    return shared_reducescatter(*group.shm(), memory, chunks, reduction, Form::kTensor);
  }
  // Two levels would need room for partial sums of other ranks' chunks.
  ring_reducescatter(group, memory, topology.by_host, select(chunks, topology.by_host.ranks),
                     reduction);
}

void allgather(Group& group, Memory& memory, const Chunks& chunks) {
  const Topology& topology = group.topology();
  if (group.shm() != nullptr) {
    if (topology.one_host()) return allgather_within_host(group, memory, chunks);
    allgather_within_host(group, memory, select(chunks, topology.neighbours()));
  } else {
    chunks[group.rank()].keep(memory, chunks[group.rank()].all());
    memory.finish();
  }
  if (!topology.one_host()) allgather_across_hosts(group, memory, chunks);
}

void broadcast(Group& group, Memory& memory, const Pieces& data, int root) {
  const Topology& topology = group.topology();
  if (topology.one_host() && group.size() > 1)
    return broadcast_within_host(group, memory, data, root);
  // One rank of each host receives for it: the first, or the root itself.
  RingOrder receivers{{}, topology.host()};
  for (const std::vector<int>& host : topology.hosts) receivers.ranks.push_back(host[0]);
  receivers.ranks[topology.host_of[root]] = root;
  const int receiver = receivers.ranks[topology.host()];

  if (!topology.one_host() && group.rank() == receiver) {
    tree_broadcast(group, memory, receivers, data, topology.host_of[root]);
  }
  if (group.shm() != nullptr) {
    broadcast_within_host(group, memory, receiver == root ? data : data.results(),
                          topology.local_rank_of[receiver]);
  } else if (group.rank() == root) {
    data.keep(memory, data.all());
    memory.finish();
  }
}

void alltoall(Group& group, Memory& memory, std::span<const Piece> outgoing,
              std::span<const Piece> incoming, std::size_t longest) {
  if (group.topology().one_host() && group.size() > 1) {
    return alltoall_within_host(group, memory, outgoing, incoming, longest);
  }
  pairwise_alltoall(group, memory, outgoing, incoming);
}

std::string first_error(Group& group, const std::string& own) {
  const ByteView text = std::as_bytes(std::span(own.c_str(), own.size() + 1));
  Bytes state(text.begin(), text.end());
  const auto merge = [](Bytes& ours, Block our_block, ByteView theirs, Block their_block) {
    if (theirs.size() > 1 && (ours.size() == 1 || their_block.first < our_block.first)) {
      ours.assign(theirs.begin(), theirs.end());
    }
  };
  group.merge(state, merge);
  return {reinterpret_cast<const char*>(state.data()), state.size() - 1};
}

}  // namespace hvd
