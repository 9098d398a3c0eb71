// What device.cpp offers to a library that runs on the simulated GPU.
#pragma once

#include <cstddef>
#include <mutex>

#include "controls.h"
#include "device/device.h"
#include "memory.h"
#include "stream.h"

#define EXPORTED extern "C" [[gnu::visibility("default")]]

namespace simulator {

// Guards all of the simulator. Work in a stream runs with it held, and the rest here need it.
std::recursive_mutex& mutex();

// The thread's device, or -1.
int selected_device();
Queue& queue(hvd::Stream stream);
// False for the host's memory, unless it is pinned or passes for a GPU's.
bool is_for_kernels(const std::byte* address);
// Where the host finds these bytes of the device's.
std::byte* reach(int index, const std::byte* address, std::size_t bytes);

}  // namespace simulator
