// A kind of memory in which tensors lie, and the means to work on it. The algorithms touch data in
// no other way, so they serve the host and a device alike, and sum in the same order on both.
#pragma once

#include <cstddef>
#include <span>

#include "common/bytes.h"
#include "reduce/reduce.h"
#include "transport/shm/buffer.h"

namespace hvd {

// Work may be done at any time up to the next `finish`, and in any order between two calls of
// `start` or `finish`. Every algorithm ends with a `finish`.
class Memory {
 public:
  // Segments in flight between two ranks. Fewer leave the wire idle while one is being reduced;
  // more push the scratch buffers out of the cache.
  static constexpr std::size_t kWindow = 4;

  virtual ~Memory() = default;

  virtual void copy(const std::byte* from, std::size_t bytes, std::byte* to) = 0;
  // `copy`, to a part of a result that is `whole` bytes long.
  virtual void deliver(const std::byte* from, std::size_t bytes, std::byte* to,
                       std::size_t /*whole*/) {
    copy(from, bytes, to);
  }
  // All sources but the first have the same form.
  virtual void reduce(const Reduction& reduction, std::span<const Source> sources, Sink sink,
                      std::size_t count) = 0;
  void convert(const Reduction& reduction, Source source, Sink sink, std::size_t count) {
    reduce(reduction, {&source, 1}, sink, count);
  }

  // Sets the work going, so that it runs while the caller waits for something else.
  virtual void start() {}
  virtual void finish() {}

  // Whether host code, the transport included, can touch the tensors. If not, it goes by way of
  // `scratch`.
  virtual bool is_host() const = 0;

  // One of 2 * kWindow buffers, each a segment long, that both host code and the work can touch.
  // After a failure, transfers may use them for longer than their collective lasts.
  virtual std::byte* scratch(std::size_t index) = 0;
  virtual std::size_t segment_bytes() const = 0;

  // Where the shared-memory buffer's data goes. Only for a rank with neighbours.
  virtual const Slots& slots() const = 0;
};

class HostMemory final : public Memory {
 public:
  HostMemory(std::size_t segment_bytes, const ShmBuffer* shm)
      : segment_bytes_(segment_bytes), shm_(shm) {}

  void copy(const std::byte* from, std::size_t bytes, std::byte* to) override {
    copy_bytes(from, bytes, to);
  }
  void deliver(const std::byte* from, std::size_t bytes, std::byte* to,
               std::size_t whole) override {
    // With its input, such a result is more than a core's share of the last cache, of 2 to 4 MiB.
    // Streaming a shorter one would send it to memory, from where its caller must fetch it back.
    constexpr std::size_t kBeyondCache = std::size_t{4} << 20;
    (whole < kBeyondCache ? copy_bytes : stream_bytes)(from, bytes, to);
  }
  void reduce(const Reduction& reduction, std::span<const Source> sources, Sink sink,
              std::size_t count) override {
    hvd::reduce(reduction, sources, sink, count);
  }

  bool is_host() const override { return true; }
  std::byte* scratch(std::size_t index) override {
    if (!scratch_) scratch_ = allocate(2 * kWindow * segment_bytes_);
    return scratch_.get() + (index * segment_bytes_);
  }
  std::size_t segment_bytes() const override { return segment_bytes_; }
  const Slots& slots() const override { return shm_->host_slots(); }

 private:
  std::size_t segment_bytes_;
  const ShmBuffer* shm_;
  Allocation scratch_;
};

}  // namespace hvd
