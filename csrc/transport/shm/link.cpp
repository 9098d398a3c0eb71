#include "transport/shm/link.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "common/errors.h"
#include "reduce/reduce.h"

namespace hvd {
namespace {

// A frame's number shares a cache line with its first bytes, so a short message costs its receiver
// one cache miss.
struct Frame {
  std::atomic<std::uint32_t> number;  // written last
  std::uint32_t message_bytes;
  std::array<std::byte, (8 << 10) + 256 - 8> data;  // a round with the most payloads, and its names
};

struct Mailbox {
  std::array<Frame, 8> frames;
  alignas(128) std::atomic<std::uint32_t> consumed;
};

static_assert(sizeof(Mailbox) == kMailboxBytes);

class SharedLink final : public Link {
  static constexpr std::size_t kFrameBytes = sizeof(Frame::data);
  static constexpr std::uint32_t kFrames = std::tuple_size_v<decltype(Mailbox::frames)>;

 public:
  SharedLink(std::byte* inbox, std::byte* outbox)
      : inbox_(*reinterpret_cast<Mailbox*>(inbox)), outbox_(*reinterpret_cast<Mailbox*>(outbox)) {}

  bool send(ByteView message) override {
    if (message.size() > kLongestMessage) throw Failure("a message is longer than 1 GiB");
    do {
      if (!has_room()) return false;
      Frame& frame = outbox_.frames[produced_ % kFrames];
      const ByteView part = message.subspan(sent_, std::min(kFrameBytes, message.size() - sent_));
      // The receiver keeps reading the first line, so that is written last, and all at once.
      const std::size_t head = std::min(kCacheLine - offsetof(Frame, data), part.size());
      copy_bytes(part.data() + head, part.size() - head, frame.data.data() + head);
      std::copy_n(part.data(), head, frame.data.data());
      frame.message_bytes = static_cast<std::uint32_t>(message.size());
      frame.number.store(++produced_, std::memory_order_release);
      sent_ += part.size();
    } while (sent_ < message.size());
    sent_ = 0;
    return true;
  }

  std::optional<ByteView> peek() override {
    while (!assembled_) {
      const Frame& frame = inbox_.frames[consumed_ % kFrames];
      if (frame.number.load(std::memory_order_acquire) != consumed_ + 1) return std::nullopt;
      const std::size_t length = frame.message_bytes;
      if (length > kLongestMessage || length < assembly_.size()) {
        throw Failure("received a message of impossible length");
      }
      if (length <= kFrameBytes) return ByteView(frame.data).first(length);
      const ByteView part =
          ByteView(frame.data).first(std::min(kFrameBytes, length - assembly_.size()));
      assembly_.insert(assembly_.end(), part.begin(), part.end());
      assembled_ = assembly_.size() == length;
      release_frame();
    }
    return assembly_;
  }

  void pop() override {
    if (!assembled_) return release_frame();
    assembled_ = false;
    assembly_.clear();
  }

 private:
  // Reads the receiver's counter, which is a cache miss, only when the last reading runs out.
  bool has_room() {
    if (produced_ - freed_ == kFrames) freed_ = outbox_.consumed.load(std::memory_order_acquire);
    return produced_ - freed_ < kFrames;
  }

  void release_frame() { inbox_.consumed.store(++consumed_, std::memory_order_release); }

  Mailbox& inbox_;
  Mailbox& outbox_;
  std::uint32_t produced_ = 0, freed_ = 0, consumed_ = 0;  // frames; they wrap
  std::size_t sent_ = 0;                                   // bytes of the current message
  Bytes assembly_;                                         // of a message longer than a frame
  bool assembled_ = false;
};

}  // namespace

std::unique_ptr<Link> shared_link(std::byte* inbox, std::byte* outbox) {
  return std::make_unique<SharedLink>(inbox, outbox);
}

}  // namespace hvd
