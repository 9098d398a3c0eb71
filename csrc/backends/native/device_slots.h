// The slots through which the ranks of a host exchange device memory.
//
// Each rank allocates its own on its GPU, and opens the others'. If any of them cannot, all use the
// host's slots instead, pinned. That is slower, but the algorithms and their results are the same.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backends/common/device_memory.h"
#include "collectives/group/group.h"
#include "device/device.h"
#include "transport/shm/buffer.h"

namespace hvd {

class DeviceSlots {
 public:
  // Gives `memory` its slots, unless this rank is alone on its host. Collective among the ranks
  // there.
  void open(Group& group, DeviceMemory& memory);

  // Lets go of the others' memory. The device must be done with it.
  void close() { mappings_.clear(); }
  // Says that this rank holds none of the others' memory. Its own goes when all have said so.
  static void leave(ShmBuffer& shm);

 private:
  // These two return the first rank's reason for refusing, or nothing.
  std::string share(Group& group, Device& device);
  std::string try_out(Group& group, DeviceMemory& memory);
  void pin_host_slots(ShmBuffer& shm, Device& device);

  Slots slots_;
  std::vector<Device::Mapping> mappings_;
};

}  // namespace hvd
