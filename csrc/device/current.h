// The *current* device: the one GPU on which this process's collectives run. Unlike CUDA's, it is
// the same for all threads.
#pragma once

#include <cstddef>
#include <functional>
#include <future>
#include <memory>
#include <string>

#include "device/device.h"

namespace hvd {

// Loads an implementation of Device, and makes its device `index` the current one. If that cannot
// run our kernels, this throws std::runtime_error.
void set_current_device(const std::string& library, int index);

// Throws Failure if there is none.
Device& current_device();

// The frameworks keep the memory that their tensors have freed, where we cannot allocate it.
// `empty` calls `drop`, which lets go of tensors, and has them give it back. It runs on a thread of
// its own, where it may take the GIL.
using Drop = std::function<void()>;
void empty_caches_with(std::function<void(const Drop&)> empty);
std::future<void> empty_caches(Drop drop);

struct FreeOnDevice {
  Device* device = nullptr;
  Stream stream = Stream::kDefault;  // the last to use the memory, if any still may

  void operator()(std::byte* data) const { device->free(stream, data); }
};

using DeviceAllocation = std::unique_ptr<std::byte, FreeOnDevice>;

// Copies the start of `from`, and then frees it, both in the order of `stream`.
void move_on_device(Stream stream, DeviceAllocation from, std::size_t bytes, std::byte* to);

}  // namespace hvd
