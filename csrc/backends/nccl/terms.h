// What NCCL demands of a communicator's members. It would tell only some of them what is amiss,
// and leave the rest waiting.
#pragma once

#include <memory>
#include <string>

#include "backends/common/device_memory.h"
#include "backends/nccl/library.h"

namespace hvd::nccl {

// What one member brings.
struct Means {
  // Throws std::runtime_error.
  Means(Group& group, const Places& places) : library(places), memory(group) {}

  const Library library;
  DeviceMemory memory;
};

// Collective. Unless every member has the same NCCL and a GPU of its own, all get the same
// `problem`, and null. Cost: a butterfly, and an allgather of 32 bytes a rank.
std::unique_ptr<Means> agree_on_terms(Group& group, const Places& places, std::string& problem);

}  // namespace hvd::nccl
