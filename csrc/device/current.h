// The *current* device: the one GPU on which this process's collectives run. Unlike CUDA's, it is
// set once, for all threads.
#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "device/device.h"

namespace hvd {

// Loads an implementation of Device, and makes its device `index` the current one. Throws Failure.
void set_current_device(const std::string& library, int index);

// Throws Failure if there is none.
Device& current_device();

struct FreeOnDevice {
  Device* device = nullptr;
  Stream stream = Stream::kDefault;  // the last to use the memory, if any still may

  void operator()(std::byte* data) const { device->free(stream, data); }
};

using DeviceAllocation = std::unique_ptr<std::byte, FreeOnDevice>;

// Copies the start of `from`, and then frees it, both in the order of `stream`.
void move_on_device(Stream stream, DeviceAllocation from, std::size_t bytes, std::byte* to);

}  // namespace hvd
