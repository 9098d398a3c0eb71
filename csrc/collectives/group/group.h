// The members of a process set, and the ways in which this one reaches the others.
// From here down, a rank is a position in the set.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "collectives/group/butterfly.h"
#include "collectives/group/routes.h"
#include "collectives/group/topology.h"
#include "collectives/memory/memory.h"
#include "common/waiter.h"
#include "transport/channel.h"
#include "transport/shm/buffer.h"
#include "transport/shm/shared_memory.h"

namespace hvd {

enum class Algorithm : std::uint8_t { kAuto, kRing, kDoubling };

struct Tuning {
  Algorithm algorithm = Algorithm::kAuto;
  // Shorter segments pay more often for a message or a barrier; longer ones fall out of the cache
  // between being received and being passed on. A whole number of cache lines.
  std::size_t segment_bytes = std::size_t{128} << 10;
  // Whether to try sharing device memory among the ranks of a host.
  bool device_ipc = true;
};

struct Membership {
  Transport& transport;
  int first_channel;                     // of kChannels consecutive ones that are this set's alone
  std::vector<int> members;              // their global ranks, in any order
  int rank;                              // this process's position among them
  std::vector<int> hosts;                // for each member; equal where memory is shared
  std::shared_ptr<SharedMemory> memory;  // if another member shares this one's host
  bool is_pair = false;                  // for the messages between two members of a set

  static constexpr int kChannels = 2;
};

// What this rank has done in a process set. Tests tell by these which path was taken.
struct Counters {
  std::uint64_t data_bytes;        // that the ring, tree and pairwise algorithms have sent
  Traffic butterfly;               // in matching rounds and recursive doubling
  std::uint64_t direct_transfers;  // collectives that copied straight between neighbours
};

SharedLayout shared_layout(int size, std::size_t segment_bytes);

class Group {
 public:
  using Warn = std::function<void(const std::string&)>;

  Group(const Membership& membership, const Tuning& tuning, Waiter& waiter, Warn warn);

  int rank() const { return topology_.rank; }
  int size() const { return topology_.size(); }
  std::span<const int> members() const { return data_.members(); }  // their global ranks
  int position_of(int global_rank) const;
  const Topology& topology() const { return topology_; }
  const Tuning& tuning() const { return tuning_; }
  // Up to this length, a message through the butterfly is quicker than any other algorithm.
  std::size_t small_bytes() const;

  Channel& channel() { return data_; }
  Butterfly& butterfly() { return butterfly_; }
  ShmBuffer* shm() { return shm_ ? &*shm_ : nullptr; }  // null for a rank alone on its host
  Routes& routes() { return routes_; }
  Waiter& waiter() { return waiter_; }
  Counters counters() const;
  void warn(const std::string& message) const { warn_(message); }

  Memory& host() { return host_; }

  void wait(Transfer& transfer) {
    waiter_.until([&] { return transfer.done(); }, transfer.peer());
  }

  // A whole pass of the butterfly.
  template <class Merge>
  void merge(Bytes& state, Merge how) {
    waiter_.until([&] { return butterfly_.advance(state, how); }, butterfly_.awaited());
  }

  void barrier();

  // Sends to one rank while receiving from another, at any length, and waits for both.
  void exchange(int to, ByteView outgoing, int from, ByteSpan incoming);

  // Host memory for transfers, which after a failure may outlive their collective. It is one buffer
  // that grows on demand.
  ByteSpan workspace(std::size_t bytes);

  // Ends all traffic. False if the transport or a neighbour may still touch this object's buffers,
  // or a collective's.
  bool close();

 private:
  std::unique_ptr<Link> connect(int peer, std::size_t index);

  Topology topology_;
  Tuning tuning_;
  Waiter& waiter_;
  Warn warn_;
  std::shared_ptr<SharedMemory> memory_;
  SharedLayout layout_;
  Channel data_, links_;
  std::optional<ShmBuffer> shm_;
  Routes routes_;
  Butterfly butterfly_;
  HostMemory host_;
  Bytes workspace_;
};

}  // namespace hvd
