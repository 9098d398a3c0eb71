// The current device's memory. Work is gathered into batches, each one launch on a stream of our
// own. It is the host that waits, for that stream and then for its peers; no kernel ever does.
#pragma once

#include <cstddef>
#include <memory>

#include "backends/native/device_slots.h"
#include "collectives/memory/memory.h"
#include "device/current.h"

namespace hvd {

class DeviceMemory final : public Memory {
 public:
  // Collective among the ranks of this host.
  explicit DeviceMemory(Group& group);

  void copy(const std::byte* from, std::size_t bytes, std::byte* to) override;
  void reduce(const Reduction& reduction, std::span<const Source> sources, Sink sink,
              std::size_t count) override;
  void start() override;
  void finish() override;

  bool is_host() const override { return false; }
  std::byte* scratch(std::size_t index) override;
  std::size_t segment_bytes() const override { return segment_bytes_; }
  const Slots& slots() const override { return slots_.get(); }

  // These come before all work that is asked for later.
  void await(const Device::Event& event);
  DeviceAllocation allocate(std::size_t bytes);
  void zero(std::byte* data, std::size_t bytes);

  // Drops the work that has not started. False if the device may still be doing the rest.
  bool close();

 private:
  void add(const KernelParams& params, std::span<const Source> sources, Sink sink,
           std::size_t bytes);
  Stream busy_stream();

  Device& device_;
  Waiter& waiter_;
  int rank_;
  std::size_t segment_bytes_;
  std::shared_ptr<const Stream> stream_;
  Device::Mapping scratch_;
  DeviceSlots slots_;
  Batch batch_{};
  bool busy_ = false;
};

}  // namespace hvd
