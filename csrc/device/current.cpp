#include "device/current.h"

#include <dlfcn.h>

#include <atomic>
#include <thread>
#include <utility>

#include "common/errors.h"

namespace hvd {
namespace {

std::atomic<Device*> current = nullptr;
// Set before there is a device.
std::function<void(const Drop&)> cache_emptier = [](const Drop&) {};

}  // namespace

void set_current_device(const std::string& library, int index) {
  void* module = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* open = module != nullptr ? dlsym(module, "hvd_open_device") : nullptr;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): its text is per thread
  if (open == nullptr) throw Failure(std::string("the GPU module does not load: ") + dlerror());
  Device* device = reinterpret_cast<decltype(&hvd_open_device)>(open)(index);
  device->load_kernels();
  current = device;
}

Device& current_device() {
  if (Device* device = current) return *device;
  throw Failure(
      "the other ranks' tensors are on GPUs, and this one has used none. Pass its GPU's index to "
      "join.");
}

void empty_caches_with(std::function<void(const Drop&)> empty) { cache_emptier = std::move(empty); }

std::future<void> empty_caches(Drop drop) {
  std::packaged_task<void()> task([drop = std::move(drop)] { cache_emptier(drop); });
  std::future<void> done = task.get_future();
  std::thread(std::move(task)).detach();  // so that a caller can give up
  return done;
}

void move_on_device(Stream stream, DeviceAllocation from, std::size_t bytes, std::byte* to) {
  if (bytes == 0) return;
  from.get_deleter().stream = stream;
  const Source source{from.get(), Form::kTensor};
  Batch batch{};
  batch.add({}, {&source, 1}, {to, Form::kTensor}, bytes);
  from.get_deleter().device->launch(stream, batch);
}

}  // namespace hvd
