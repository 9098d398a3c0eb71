// A non-blocking communicator, as the host sees it: ready, in progress or failed.
#pragma once

#include "kernel.h"

namespace simulator::nccl {

inline std::atomic<const char*> last_error = "";

inline Result failure(Result error, const char* reason) { return last_error = reason, error; }

class Communicator {
 public:
  // Without a file, the init will fail.
  Communicator(std::unique_ptr<Board::File> file, int rank, int size, int device)
      : own_(std::make_shared<Endpoint>(Endpoint{rank, size, device})) {
    if (file) own_->board.emplace(std::move(file), rank, size, device);
    pending_ = {{Call{{kInit}, {}, {}}}, std::nullopt};
  }

  Communicator(const Communicator&) = delete;

  ~Communicator() { own_->board.reset(); }

  void stop() {
    tell_peers(controls.nccl_abort_feeds_junk != 0 ? State::kFeedsJunk : State::kAborted);
    order().cancel(own_.get());
  }

  bool has_active_peer() const {
    for (int peer = 0; own_->board && peer < own_->size; ++peer) {
      const Board::Member& member = own_->board->member(peer);
      const bool uses_it = member.state == State::kPresent || member.state == State::kFailed;
      if (uses_it && Order::is_alive(member.joined)) return true;
    }
    return false;
  }

  const Endpoint& endpoint() const { return *own_; }

  // The error that a further call gets, if any.
  Result admit() const {
    require(error_ != kSuccess || (!pending_ && !initialising_),
            "a call on a communicator that is in progress");
    return error_;
  }

  Result launch(std::vector<Call> calls, hvd::Stream stream) {
    if (controls.nccl_fails_launch != 0) return fail(kCudaError, "the simulated launch failed");
    ++controls.nccl_launches;
    pending_ = {std::move(calls), stream};
    return kInProgress;
  }

  Result poll() {
    if (error_ != kSuccess) return error_;
    if (pending_ && pending_->polls-- > 0) return kInProgress;
    if (!own_->board) return fail(kSystemError, "the simulated init failed");
    if (has_dead_peer()) return fail(kRemoteError, "a peer's process has died");
    if (pending_) enter_stream();
    if (initialising_) {
      order().inits.advance_to(init_end_);
      initialising_ = own_->kernels > 0;
      return initialising_ ? kInProgress : kSuccess;
    }
    const bool cut_off = controls.nccl_network_fault == 2 && own_->kernels > 0;
    return cut_off ? fail(kRemoteError, "the simulated network failed") : kSuccess;
  }

 private:
  using State = Board::State;

  struct Pending {
    std::vector<Call> calls;
    std::optional<hvd::Stream> stream;
    int polls = 1 + random_below(3);
  };

  Order& order() const { return Order::of(own_->device); }

  void enter_stream() {
    Queue& stream = pending_->stream ? queue(*pending_->stream) : order().inits;
    ++own_->kernels;
    order().launch(stream, own_.get(), Kernel(own_, std::move(pending_->calls)));
    if (initialising_) init_end_ = stream.end();
    pending_.reset();
  }

  // One that aborted first is no news: it may have finished its work and exited.
  bool has_dead_peer() const {
    for (int peer = 0; peer < own_->size; ++peer) {
      const Board::Member& member = own_->board->member(peer);
      if (peer == own_->rank || member.state == State::kAbsent) continue;
      if (!Order::is_alive(member.joined) && member.state < State::kAborted) return true;
    }
    return false;
  }

  void tell_peers(State state) {
    if (own_->board) own_->board->member(own_->rank).state = state;
  }

  Result fail(Result error, const char* reason) {
    tell_peers(State::kFailed);
    return error_ = failure(error, reason);
  }

  std::shared_ptr<Endpoint> own_;
  std::optional<Pending> pending_;
  bool initialising_ = true;
  std::uint64_t init_end_ = 0;
  Result error_ = kSuccess;
};

}  // namespace simulator::nccl
