#include "transport/channel.h"

#include "common/errors.h"

namespace hvd {

Transfer::Transfer(Channel* channel, mpi::Handle request, int peer, bool receives)
    : channel_(channel), request_(request), peer_(peer), receives_(receives) {
  ++channel_->in_flight_;
}

Transfer& Transfer::operator=(Transfer&& other) noexcept {
  abandon();
  channel_ = std::exchange(other.channel_, nullptr);
  request_ = other.request_;
  peer_ = other.peer_;
  receives_ = other.receives_;
  return *this;
}

bool Transfer::done() {
  if (channel_ != nullptr && mpi::test(request_)) --std::exchange(channel_, nullptr)->in_flight_;
  return channel_ == nullptr;
}

void Transfer::abandon() noexcept {
  if (channel_ == nullptr) return;
  try {
    if (receives_) mpi::cancel(request_);  // a send cannot be taken back
    done();
  } catch (const Failure&) {  // NOLINT(bugprone-empty-catch): it stays counted as in flight
  }
  channel_ = nullptr;
}

Transfer Channel::send(int peer, ByteView data) {
  if (data.empty()) return {};
  bytes_sent_ += data.size();
  return {this, mpi::isend(comm_, members_[peer], tag_, data), peer, false};
}

Transfer Channel::receive(int peer, ByteSpan data) {
  if (data.empty()) return {};
  return {this, mpi::irecv(comm_, members_[peer], tag_, data), peer, true};
}

std::optional<Transfer> Channel::receive_from_any(ByteSpan data) {
  const std::optional<mpi::Handle> request = mpi::irecv_arrived(comm_, tag_, data);
  if (!request) return std::nullopt;
  return Transfer(this, *request, 0, false);  // too late to be cancelled
}

}  // namespace hvd
