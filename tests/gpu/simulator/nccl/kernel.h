// A group of calls on its stream. It posts all their inputs at once, so that they progress
// together, and ends when every one has been answered.
#pragma once

#include <chrono>
#include <cstring>
#include <optional>
#include <random>
#include <vector>

#include "arithmetic.h"
#include "board.h"

namespace simulator::nccl {

inline std::uint64_t random_below(std::uint64_t limit) {
  thread_local std::mt19937_64 random{std::random_device{}()};
  return random() % limit;
}

// One rank's end of a communicator. Its kernels may outlive the abort, but the board does not.
struct Endpoint {
  int rank, size, device;
  std::optional<Board> board{};
  int kernels = 0;  // that have been launched and have not ended
};

class Kernel {
 public:
  Kernel(std::shared_ptr<Endpoint> own, std::vector<Call> calls)
      : own_(std::move(own)), calls_(std::move(calls)) {
    const auto collectives = std::ranges::count_if(calls_, &Call::is_collective);
    for (Call& call : calls_) {
      if (!call.is_collective()) continue;
      call.in_group = collectives;
      seed_ = mix(seed_, call.bytes());
    }
  }

  // Gets as far as it can, and returns whether it has ended.
  bool operator()() {
    if (own_->board) {
      const bool is_init = calls_[0].kind == kInit;
      if (!is_init && controls.nccl_network_fault != 0) return false;
      if (!std::exchange(posted_, true)) post();
      if (!is_init && controls.nccl_withholds_results != 0) return false;
      while (next_ < calls_.size() && finish(calls_[next_])) ++next_;
      if (next_ < calls_.size()) return false;
    }
    for (; next_ < calls_.size(); ++next_) spoil(calls_[next_]);
    --own_->kernels;
    return true;
  }

 private:
  using Clock = std::chrono::steady_clock;
  using State = Board::State;

  // Between searches for a cycle, which are slow. It also leaves a rank that has skipped a launch
  // the time to abort, which excuses it.
  static constexpr std::chrono::milliseconds kPatience{250};
  static constexpr std::size_t kSlab = 1 << 14;  // elements of each rank in memory at once

  Board& board() const { return *own_->board; }

  void post() {
    for (const Call& call : calls_) board().post(call, call.in.on(own_->device), call.in.bytes);
    Order::of(own_->device).count_turn();
    searched_ = Clock::now();
  }

  bool finish(const Call& call) {
    std::vector<int> answered, late;
    bool is_junk = false;
    for (int peer = 0; peer < own_->size; ++peer) {
      if (!call.is_collective() && peer != call.root) continue;
      const bool feeds_junk = board().member(peer).state == State::kFeedsJunk;
      if (board().has_answer(call, peer)) {
        answered.push_back(peer);
      } else if (feeds_junk) {
        is_junk = true;
      } else {
        late.push_back(peer);
      }
    }
    if (!late.empty()) return search_for_cycle(call, late[random_below(late.size())]), false;
    for (const int peer : answered) call.check_against(board().terms_of(call, peer));
    is_junk ? spoil(call) : deliver(call);
    for (const int peer : answered) board().discard(call, peer);
    return true;
  }

  void search_for_cycle(const Call& call, int peer) {
    if (Clock::now() - searched_ < kPatience) return;
    searched_ = Clock::now();
    const Board::Member& member = board().member(peer);
    const Turn turn = member.state == State::kAbsent ? Turn{} : Order::latest(member.joined);
    // Only now is it certain that the answer is in none of the peer's turns up to that one.
    const bool owes = member.state == State::kPresent && !board().has_answer(call, peer);
    Order::of(own_->device).await(owes ? turn : Turn{});
  }

  void spoil(const Call& call) const {
    if (call.out.bytes != 0) std::memset(call.out.on(own_->device), 0x5b, call.out.bytes);
  }

  void deliver(const Call& call) const {
    std::byte* out = call.out.on(own_->device);
    if (out == nullptr) return;
    if (call.reduces()) return reduce(call, out);
    if (call.kind != kAllGather) return board().read(call, call.root, 0, out, call.bytes());
    for (int peer = 0; peer < own_->size; ++peer) {
      board().read(call, peer, 0, out + (peer * call.bytes()), call.bytes());
    }
  }

  void reduce(const Call& call, std::byte* out) const {
    const std::size_t width = kWidths[call.type];
    const std::size_t first = call.kind == kReduceScatter ? own_->rank * call.count : 0;
    std::vector<std::byte> parts(own_->size * std::min(kSlab, call.count) * width);
    for (std::size_t done = 0; done < call.count; done += kSlab) {
      const std::size_t count = std::min(kSlab, call.count - done);
      for (int peer = 0; peer < own_->size; ++peer) {
        board().read(call, peer, (first + done) * width, &parts[peer * count * width],
                     count * width);
      }
      kReducers[call.type](call.op, parts.data(), own_->size, count, mix(seed_, first + done),
                           out + (done * width));
    }
  }

  std::shared_ptr<Endpoint> own_;
  std::vector<Call> calls_;
  std::uint64_t seed_ = 0;  // of the order of sums: the same on all ranks, since the groups are
  bool posted_ = false;
  std::size_t next_ = 0;
  Clock::time_point searched_;
};

}  // namespace simulator::nccl
