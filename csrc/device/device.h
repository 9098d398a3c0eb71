// All that the core asks of a GPU. An implementation is a shared object of its own, which holds
// none of the core's state and calls none of its functions.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "device/batch.h"

namespace hvd {

// A queue of work, which runs in order and at some later time. The frameworks' streams are valid.
enum class Stream : std::uintptr_t { kDefault = 0 };  // NOLINT(performance-enum-size)

// Thread-safe. A failure is a std::runtime_error, in words for the user.
class Device {
 public:
  // Each of these lets go of what it points to when its last copy goes.
  using Event = std::shared_ptr<void>;
  using Mapping = std::shared_ptr<std::byte>;
  using Selection = std::shared_ptr<void>;

  // Names a shareable allocation to the other processes of the host.
  using IpcHandle = std::array<std::byte, 64>;
  using Uuid = std::array<std::byte, 16>;

  virtual ~Device() = default;

  // Makes this the calling thread's device meanwhile, as NCCL needs. The other calls, which each
  // do so by themselves, are then cheaper.
  virtual Selection select() = 0;

  // A stream that waits for no other unless it is told to.
  virtual std::shared_ptr<const Stream> make_stream() = 0;
  // Marks the work that is in the stream now.
  virtual Event record(Stream stream) = 0;
  virtual bool is_idle(Stream stream) = 0;

  // These take their place in the stream, and return at once.
  virtual void await(Stream stream, const Event& event) = 0;
  virtual void launch(Stream stream, const Batch& batch) = 0;
  virtual void zero(Stream stream, std::byte* data, std::size_t bytes) = 0;
  virtual std::byte* allocate(Stream stream, std::size_t bytes) = 0;
  virtual void free(Stream stream, std::byte* data) noexcept = 0;

  // The rest are slow, and may wait for the whole device. They are for setting up.

  // Fails if the build has no code that this GPU and its driver can run.
  virtual void load_kernels() = 0;
  virtual Uuid uuid() = 0;
  // Host memory that kernels reach at the same address.
  virtual Mapping allocate_pinned(std::size_t bytes) = 0;
  // The address at which kernels reach these pages of the host's.
  virtual Mapping pin(std::byte* pages, std::size_t bytes) = 0;
  // Device memory that must outlive all that `open_shared` makes of the IPC handle.
  virtual Mapping allocate_shared(std::size_t bytes, IpcHandle& ipc_handle) = 0;
  virtual Mapping open_shared(const IpcHandle& ipc_handle) = 0;
};

}  // namespace hvd

// The shared object's two symbols. Neither starts the driver.
extern "C" {
// There is one Device for each index. It is never destroyed, and costs nothing until it is used.
[[gnu::visibility("default")]] hvd::Device* hvd_open_device(int index);
// The oldest driver that it can use, as cuDriverGetVersion counts.
[[gnu::visibility("default")]] int hvd_oldest_driver();
}
