#include "backends/native/native.h"

#include "backends/common/blocks.h"
#include "backends/common/fusion.h"
#include "backends/common/overflow.h"
#include "backends/common/preparation.h"
#include "backends/native/device_slots.h"
#include "collectives/collectives.h"

namespace hvd {
namespace {

class NativeCommunicator final : public Communicator {
 public:
  explicit NativeCommunicator(Group& group) : group_(group) {}

  void run(std::span<const Task> tasks) override {
    Fusion on_host(group_);
    const bool on_device = uses_device(tasks);
    Device::Selection selection;
    if (on_device) {
      if (!device_) {
        device_ = std::make_unique<DeviceMemory>(group_);
        slots_.open(group_, *device_);
      }
      selection = device_->device().select();
    }
    for (const Task& task : tasks) {
      const Request& request = *task.request;
      const std::size_t longest = prepare(group_, device_.get(), task);
      for (std::size_t i = 0; i < request.operands.size() && !request.error; ++i) {
        const bool is_on_device = request.signature.tensors[i].on_device;
        if (request.signature.pattern() == Pattern::kAlltoall) {  // which is never fused
          alltoall(group_, is_on_device ? *device_ : group_.host(), outgoing_blocks(request),
                   incoming_blocks(request), longest);
        } else if (!is_on_device) {
          on_host.add(task, i);
        }
      }
    }
    on_host.run(group_.host());
    if (on_device) run_on_device(tasks);
  }

  bool abort() override {
    if (device_ && !device_->close()) return false;
    slots_.close();
    if (group_.shm() != nullptr) DeviceSlots::leave(*group_.shm());
    return true;
  }

 private:
  void run_on_device(std::span<const Task> tasks) {
    // Within a host, float16 is summed in float32.
    if (!group_.topology().one_host()) look_for_overflow(group_, *device_, tasks, {Op::kAverage});
    Fusion fusion(group_);
    for_each_tensor(tasks, true, [&](const Task& task, std::size_t i) { fusion.add(task, i); });
    fusion.run(*device_);
  }

  Group& group_;
  std::unique_ptr<DeviceMemory> device_;
  DeviceSlots slots_;
};

class NativeBackend final : public Backend {
 public:
  bool supports(const Signature&) const override { return true; }
  std::unique_ptr<Communicator> open(Group& group) override {
    return std::make_unique<NativeCommunicator>(group);
  }
};

}  // namespace

std::shared_ptr<Backend> native_backend() { return std::make_shared<NativeBackend>(); }

}  // namespace hvd
