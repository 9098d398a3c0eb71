#include "transport/link.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "common/errors.h"

namespace hvd {
namespace {

// A message travels behind its length. Its head fits a receive that was posted in ignorance of
// that length; a tail, if there is one, follows as a second transfer.
class ChannelLink final : public Link {
  static constexpr std::size_t kPrefix = sizeof(std::uint64_t);
  // A longer tail costs a second latency; every link holds a head's worth of memory.
  static constexpr std::size_t kHead = std::size_t{72} << 10;

 public:
  ChannelLink(Channel& channel, int peer) : channel_(channel), peer_(peer), inbox_(kHead) {}

  bool send(ByteView message) override {
    if (outbox_.empty()) {
      const std::uint64_t length = message.size();
      const ByteView prefix = std::as_bytes(std::span(&length, 1));
      outbox_.assign(prefix.begin(), prefix.end());
      outbox_.insert(outbox_.end(), message.begin(), message.end());
      const std::size_t head = std::min(kHead, outbox_.size());
      sending_head_ = channel_.send(peer_, ByteView(outbox_).first(head));
      sending_tail_ = channel_.send(peer_, ByteView(outbox_).subspan(head));
    }
    if (!sending_head_.done() || !sending_tail_.done()) return false;
    outbox_.clear();
    return true;
  }

  std::optional<ByteView> peek() override {
    if (stage_ == Stage::kIdle) {
      receiving_ = channel_.receive(peer_, ByteSpan(inbox_).first(kHead));
      stage_ = Stage::kHead;
    }
    if (stage_ == Stage::kHead && receiving_.done()) {
      std::memcpy(&length_, inbox_.data(), kPrefix);
      if (length_ > kLongestMessage) throw Failure("received a message of impossible length");
      inbox_.resize(std::max(kHead, kPrefix + length_));
      receiving_ = channel_.receive(peer_, ByteSpan(inbox_).subspan(kHead));
      stage_ = Stage::kTail;
    }
    if (stage_ != Stage::kTail || !receiving_.done()) return std::nullopt;
    return ByteView(inbox_).subspan(kPrefix, length_);
  }

  void pop() override { stage_ = Stage::kIdle; }

  void close() override {
    receiving_ = {};
    sending_head_ = {};
    sending_tail_ = {};
  }

 private:
  enum class Stage : std::uint8_t { kIdle, kHead, kTail };

  Channel& channel_;
  int peer_;
  Bytes inbox_, outbox_;
  Transfer receiving_, sending_head_, sending_tail_;
  Stage stage_ = Stage::kIdle;
  std::uint64_t length_ = 0;
};

}  // namespace

std::unique_ptr<Link> channel_link(Channel& channel, int peer) {
  return std::make_unique<ChannelLink>(channel, peer);
}

}  // namespace hvd
