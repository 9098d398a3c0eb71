#include "transport/channel.h"

#include <exception>

namespace hvd {

Transfer::Transfer(Channel* channel, Transport::Token token, int peer, bool receives)
    : channel_(channel), token_(token), peer_(peer), receives_(receives) {
  ++channel_->in_flight_;
}

Transfer& Transfer::operator=(Transfer&& other) noexcept {
  abandon();
  channel_ = std::exchange(other.channel_, nullptr);
  token_ = other.token_;
  peer_ = other.peer_;
  receives_ = other.receives_;
  return *this;
}

bool Transfer::done() {
  if (channel_ != nullptr && channel_->transport_.test(token_))
    --std::exchange(channel_, nullptr)->in_flight_;
  return channel_ == nullptr;
}

void Transfer::abandon() noexcept {
  if (channel_ == nullptr) return;
  try {
    if (channel_->transport_.abandon(token_, receives_)) --channel_->in_flight_;
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it stays counted as in flight
  }
  channel_ = nullptr;
}

Transfer Channel::send(int peer, ByteView data) {
  if (data.empty()) return {};
  bytes_sent_ += data.size();
  return {this, transport_.send(id_, members_[peer], data), peer, false};
}

Transfer Channel::receive(int peer, ByteSpan data) {
  if (data.empty()) return {};
  return {this, transport_.receive(id_, members_[peer], data), peer, true};
}

std::optional<Transfer> Channel::receive_from_any(ByteSpan data) {
  const std::optional<Transport::Token> token = transport_.receive_from_any(id_, data);
  if (!token) return std::nullopt;
  return Transfer(this, *token, 0, false);  // too late to be cancelled
}

}  // namespace hvd
