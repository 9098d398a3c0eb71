// A device runs one NCCL kernel at a time, in the order of their launches. So ranks that launch in
// different orders are certain to wait for each other in a cycle, which is found here.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <deque>
#include <map>

#include "shared.h"

namespace simulator::nccl {

// One kernel's time on one device, as any process can name it.
struct alignas(8) Turn {
  int process;
  std::uint16_t file, number;

  bool operator==(const Turn&) const = default;
};

class Order {
 public:
  static Order& of(int device) {
    static auto* const orders = new std::map<int, Order>;
    return (*orders)[device];
  }

  Order() { status().current = {getpid(), static_cast<std::uint16_t>(shared_->file), 0}; }

  // `run` is tried whenever the stream is, once the device's earlier kernels have ended.
  void launch(Queue& stream, const void* communicator, Queue::Work run) {
    const std::uint64_t ticket = ++tickets_;
    waiting_.push_back({ticket, communicator, &stream, stream.end() + 1});
    stream.add([=, this] {
      if (std::ranges::count(waiting_, ticket, &Entry::ticket) == 0) return run();  // cancelled
      // Nobody else need be waiting for the streams of those ahead.
      for (Entry first; (first = waiting_.front()).ticket != ticket;) {
        if (!first.stream->advance_to(first.end)) return false;
      }
      if (!run()) return false;
      status().awaited = Turn{};
      waiting_.pop_front();
      return true;
    });
  }

  // The communicator's kernels neither wait for others any longer, nor hold them up.
  void cancel(const void* communicator) {
    if (!waiting_.empty() && waiting_[0].communicator == communicator) status().awaited = Turn{};
    std::erase_if(waiting_, [&](const Entry& entry) { return entry.communicator == communicator; });
  }

  // Says that the running kernel has posted all that it ever will.
  void count_turn() {
    Turn turn = current();
    ++turn.number;
    status().current = turn;
  }

  Turn current() const { return status().current; }

  // The latest turn on the device that once had `earlier`.
  static Turn latest(Turn earlier) {
    const auto peer = Shared<Status>::open(earlier.process, earlier.file, kName);
    return peer ? peer->header->current.load() : Turn{};
  }

  static bool is_alive(Turn turn) { return has_open(turn.process, turn.file, kName); }

  // Says that the running kernel cannot end before `turn` has. That stays true however late it is
  // read, so a cycle of such claims needs no snapshot to be a deadlock.
  void await(Turn turn) {
    status().awaited = turn;
    for (int hops = 0; hops < kLongestCycle; ++hops) {
      const auto peer = Shared<Status>::open(turn.process, turn.file, kName);
      if (!peer || peer->header->current.load() != turn) return;
      const Turn next = peer->header->awaited;
      if (peer->header->current.load() != turn) return;
      require(next != current(), "deadlock: the ranks launched in different orders");
      turn = next;
    }
  }

  // Inits take turns like kernels, but are in none of the caller's streams.
  Queue inits;

 private:
  static constexpr const char* kName = "simulated NCCL order";
  static constexpr int kLongestCycle = 64;

  struct Status {
    std::atomic<Turn> current, awaited;
  };

  struct Entry {
    std::uint64_t ticket;
    const void* communicator;
    Queue* stream;
    std::uint64_t end;  // the stream's position after the kernel
  };

  Status& status() const { return *shared_->header; }

  std::unique_ptr<Shared<Status>> shared_ = Shared<Status>::create(kName);
  std::deque<Entry> waiting_;
  std::uint64_t tickets_ = 0;
};

}  // namespace simulator::nccl
