// The slots through which the ranks of a host exchange device memory.
//
// Each rank allocates its own on its GPU, and opens the others'. If any of them cannot, all use the
// host's slots instead, pinned. That is slower, but the algorithms and their results are the same.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "collectives/group/group.h"
#include "device/device.h"
#include "transport/shm/buffer.h"

namespace hvd {

class DeviceSlots {
 public:
  // Collective among the ranks of this host. There are no slots for a rank alone on it.
  DeviceSlots(Group& group, Device& device);

  const Slots& get() const { return slots_; }

  // Lets go of the others' memory. The device must be done with it.
  void close() { mappings_.clear(); }
  // Says that this rank holds none of the others' memory. Its own goes when all have said so.
  static void leave(ShmBuffer& shm);

 private:
  // Returns the first rank's reason for refusing, or nothing.
  std::string share(Group& group, Device& device);
  void pin_host_slots(Device& device);

  ShmBuffer* shm_;
  Slots slots_;
  std::vector<Device::Mapping> mappings_;
};

}  // namespace hvd
