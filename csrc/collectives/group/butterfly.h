// Recursive doubling: every rank comes to hold the merge of all ranks' states.
//
// The ranks of each host merge theirs, the hosts' first ranks merge those, and each hands the
// result down. So a host's link carries one rank's messages, and a host's sum is a term of the
// whole. A block counts ranks by their *place* in the topology's `by_host`.
//
// Cost: a pairing within the host. Among several, one more of the hosts, and a step down for each
// of the first's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "collectives/group/pairing.h"
#include "collectives/group/topology.h"
#include "transport/link.h"

namespace hvd {

// What one rank has sent.
struct Traffic {
  std::uint64_t messages = 0, bytes = 0;
};

class Butterfly {
 public:
  // Makes the link to `peer`. Both ends give it the same `index`: see Pairing::Step.
  using Connect = std::function<std::unique_ptr<Link>(int peer, std::size_t index)>;

  Butterfly(const Topology& topology, const Connect& connect);

  // The ranks to which this one has links.
  std::vector<int> partners() const;

  // Goes as far as it can without waiting, and returns true when `state` is the result. The next
  // call starts anew. merge(state, own block, other state, other block) updates the state.
  template <class Merge>
  bool advance(Bytes& state, Merge merge) {
    for (; next_ < steps_.size(); ++next_, sent_ = has_waited_ = false) {
      const Step& step = steps_[next_];
      awaited_ = step.peer;
      sent_ = sent_ || step.role == Role::kTakeResult || send(*step.link, state);
      if (step.role == Role::kGiveResult) {
        if (!sent_) return false;
        continue;
      }
      // Receives even while the send is stuck, or two long messages would wait for each other.
      const std::optional<ByteView> other = step.link->peek();
      has_waited_ = has_waited_ || !other;
      if (!sent_ || !other) return false;
      if (step.role == Role::kSwap) {
        merge(state, step.own, *other, step.other);
      } else {
        state.assign(other->begin(), other->end());
      }
      step.link->pop();
    }
    next_ = 0;
    return true;
  }

  // The rank for which `advance` last waited.
  const int& awaited() const { return awaited_; }

  // For `merge`: whether the other state came later than this rank's.
  bool has_waited() const { return has_waited_; }

  // Whether some partner has begun a pass that this rank has not.
  bool invited();

  void close();

  Traffic traffic() const { return traffic_; }

 private:
  using Role = Pairing::Role;

  struct Step {
    Role role;
    int peer;
    Link* link;
    Block own{}, other{};
  };

  bool send(Link& link, ByteView state) {
    if (!link.send(state)) return false;
    traffic_ = {traffic_.messages + 1, traffic_.bytes + state.size()};
    return true;
  }

  std::vector<std::unique_ptr<Link>> links_;
  std::vector<Step> steps_;
  std::size_t next_ = 0;
  bool sent_ = false, has_waited_ = false;
  int awaited_ = 0;
  Traffic traffic_;
};

}  // namespace hvd
