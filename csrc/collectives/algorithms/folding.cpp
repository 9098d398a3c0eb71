#include "collectives/algorithms/folding.h"

#include <algorithm>
#include <functional>
#include <utility>
#include <vector>

#include "collectives/algorithms/pairwise.h"
#include "collectives/algorithms/ring.h"
#include "collectives/algorithms/shared.h"
#include "collectives/algorithms/sums.h"
#include "collectives/group/pairing.h"

namespace hvd {
namespace {

// No share of `share_of` is longer.
std::size_t longest_share(std::size_t bytes, std::size_t parts) {
  return round_up(ceil_div(bytes, parts), kCacheLine);
}

// One batch of the tensors, in the group's workspace. Ranges count the tensors' bytes.
class Folding {
 public:
  Folding(Group& group, const Reduction& reduction, std::size_t bytes)
      : group_(group), topology_(group.topology()), sums_{reduction}, bytes_(bytes) {
    const std::size_t of_rail = is_on_rail() ? longest_share(bytes, topology_.rails) : 0;
    const std::size_t hosts = topology_.hosts.size();
    const std::size_t padded = round_up(bytes, kCacheLine);
    const std::size_t terms =
        std::max(topology_.neighbours().size() * of_rail, hosts * longest_share(of_rail, hosts));
    results_ = group.workspace(padded + sums_.length(padded + terms)).data();
    running_ = results_ + padded;
    terms_ = running_ + sums_.length(padded);
  }

  void begin(Piece piece, std::size_t at) const { sums_.begin(piece.in, piece.bytes, sum_at(at)); }
  void deliver(Piece piece, std::size_t at) const {
    copy_bytes(results_ + at, piece.bytes, piece.out);
  }

  void run() const {
    Range of_rail{0, bytes_};
    ShmBuffer* shm = group_.shm();
    if (shm != nullptr) {
      of_rail = fold(of_rail, topology_.rails, shm->size(), shm->rank(),
                     [&](auto... pieces) { shared_alltoall(*shm, group_.host(), pieces...); });
    }
    if (topology_.one_host()) {
      end(of_rail);
    } else if (is_on_rail()) {
      const RingOrder& rail = topology_.rail;
      end(fold(of_rail, rail.size(), rail.size(), rail.position,
               [&](auto... pieces) { pairwise_alltoall_on_rail(group_, pieces...); }));
      ring_allgather(group_, group_.host(), rail, results(of_rail, rail.size()));
    }
    if (shm != nullptr)
      shared_allgather(*shm, group_.host(), results({0, bytes_}, topology_.rails));
  }

 private:
  bool is_on_rail() const { return topology_.rail.position >= 0; }
  std::byte* sum_at(std::size_t at) const { return running_ + sums_.length(at); }
  void end(Range share) const {
    sums_.end(sum_at(share.begin), share.size(), results_ + share.begin);
  }
  Chunks results(Range range, std::size_t owners) const {
    const Piece part = Piece{results_, results_, bytes_}.slice(range);
    return split_each({&part, 1}, owners);
  }

  // Shares out `range` among the first `owners` of some members. Returns this one's share, which
  // then holds the sum of them all.
  template <class Exchange>
  Range fold(Range range, std::size_t owners, int members, int self, Exchange exchange) const {
    const auto share = [&](int member) {
      const Range part =
          std::cmp_less(member, owners) ? share_of(range.size(), owners, member) : Range{};
      return Range{range.begin + part.begin, range.begin + part.end};
    };
    const Range own = share(self);
    const std::size_t length = sums_.length(own.size());
    std::vector<Piece> outgoing, incoming;
    for (int member = 0; member < members; ++member) {
      const Range theirs = share(member);
      outgoing.push_back({sum_at(theirs.begin), nullptr, sums_.length(theirs.size())});
      incoming.push_back(
          {nullptr, member == self ? sum_at(own.begin) : terms_ + (member * length), length});
    }
    exchange(std::span(outgoing), std::span(incoming),
             sums_.length(longest_share(range.size(), owners)));
    Pairing(members).fold([&](int lower, int upper) {
      sums_.merge(incoming[lower].out, incoming[upper].out, own.size(), incoming[lower].out);
    });
    Piece{incoming[0].out, incoming[self].out, length}.keep(group_.host());
    return own;
  }

  Group& group_;
  const Topology& topology_;
  Sums sums_;
  std::size_t bytes_;
  std::byte *results_, *running_, *terms_;
};

// Within a host, a batch stays in cache. Between hosts it must outlast the wait at each step, but
// is shorter where a few rails hold the terms of many neighbours.
std::size_t segments_in_batch(const Topology& topology) {
  if (topology.one_host()) return 1;
  const std::size_t most_neighbours =
      std::ranges::max_element(topology.hosts, {}, std::ranges::size)->size();
  return ceil_div(32 * topology.rails, most_neighbours);
}

}  // namespace

void folding_allreduce(Group& group, Memory& memory, const Pieces& data,
                       const Reduction& reduction) {
  const std::size_t bytes = segments_in_batch(group.topology()) * group.tuning().segment_bytes;
  for (std::size_t index = 0; index < ceil_div(data.size(), bytes); ++index) {
    const Range range = data.segment(index, bytes);
    const Folding batch(group, reduction, range.size());
    for_each_on_host<Access::kRead>(memory, data, range, std::bind_front(&Folding::begin, &batch));
    batch.run();
    for_each_on_host<Access::kWrite>(memory, data, range,
                                     std::bind_front(&Folding::deliver, &batch));
  }
}

}  // namespace hvd
