// The current device's memory. Work is gathered into batches, each one launch on a stream of our
// own. It is the host that waits, for that stream and then for its peers; no kernel of ours does.
#pragma once

#include <cstddef>
#include <memory>
#include <stdexcept>
#include <utility>

#include "collectives/group/group.h"
#include "collectives/memory/memory.h"
#include "device/current.h"

namespace hvd {

class DeviceMemory final : public Memory {
 public:
  class Shortage : public std::runtime_error {
    using std::runtime_error::runtime_error;
  };

  explicit DeviceMemory(Group& group);

  void copy(const std::byte* from, std::size_t bytes, std::byte* to) override;
  void reduce(const Reduction& reduction, std::span<const Source> sources, Sink sink,
              std::size_t count) override;
  // Sets `found`, in scratch, if a float16 here has a magnitude of at least these bits.
  void search(const std::byte* data, std::size_t bytes, int least, std::byte* found);
  void start() override;
  void finish() override;
  // One poll of `finish`.
  bool is_idle();

  bool is_host() const override { return false; }
  std::byte* scratch(std::size_t index) override;
  std::size_t segment_bytes() const override { return segment_bytes_; }
  const Slots& slots() const override { return slots_; }
  void use(Slots slots) { slots_ = std::move(slots); }

  Device& device() const { return device_; }
  // For another's work, which then comes after all that has been asked for here.
  Stream lend_stream();

  // These come before all work that is asked for later.
  void await(const Device::Event& event);
  DeviceAllocation allocate(std::size_t bytes, const Drop& spare = [] {});  // throws Shortage
  void zero(std::byte* data, std::size_t bytes);

  // Drops the work that has not started. False if the device may still be doing the rest.
  bool close();

 private:
  void add(const KernelParams& params, std::span<const Source> sources, Sink sink,
           std::size_t bytes);
  Stream busy_stream();

  Device& device_;
  Waiter& waiter_;
  std::size_t segment_bytes_;
  std::shared_ptr<const Stream> stream_;
  Device::Mapping scratch_;
  Slots slots_;
  Batch batch_{};
  bool busy_ = false;
};

}  // namespace hvd
